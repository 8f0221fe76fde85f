"""The lightning indexer: its logits, the quantisation of its inputs to fp8, and its logits followed by top-k."""
