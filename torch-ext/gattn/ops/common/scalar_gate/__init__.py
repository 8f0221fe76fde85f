"""The token-parallel kernels of the delta rules with one gate for each head: the gated delta rule and Comba.

A token's *read key* predicts its value from the state. It is p where that is given, and otherwise k.
"""
