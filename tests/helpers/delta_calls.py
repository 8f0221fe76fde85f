"""Sizes, options and calls that several tests of the delta rules, the convolution and the summaries go through."""

import torch

from helpers.cases import (
    comba_case,
    conv_case,
    gdn_case,
    kda_case,
    merge_case,
)
from helpers.delta_rules import COMBA, GDN, KDA
from helpers.support import DEVICE, gattn

# Between them these reach every launch config: 64, 128 and 256 padded keys, in bf16 and in tf32.
HEAD_SIZES = [(16, 16), (20, 37), (64, 16), (70, 21), (96, 80), (128, 128), (192, 128), (256, 256)]

FUSED_GATE = {"use_gate_in_kernel": True}

KDA_OPTIONS = {
    "no states": {"initial_state": None, "output_final_state": False},
    "values first": {"state_v_first": True},
    "scale": {"scale": -0.3},
    "grouped values": {"heads": 2, "group": 2},
    "softplus gate": FUSED_GATE,
    "softplus gate, no bias": FUSED_GATE | {"dt_bias": None},
    "bounded gate": FUSED_GATE | {"lower_bound": -5.0},
    "bounded gate, no rate": FUSED_GATE | {"lower_bound": -30, "A_log": None},
    "beta logits": {"use_beta_sigmoid_in_kernel": True},
    "negative eigenvalues": {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True},
    "packed": {"lengths": [70, 3, 64]},
}

# KDA's, but for the bounded gate.
GDN_OPTIONS = {name: options for name, options in KDA_OPTIONS.items() if "lower_bound" not in options} | {
    "as given": {"use_qk_l2norm_in_kernel": False}
}

COMBA_OPTIONS = {
    "no states": {"initial_state": None, "output_final_state": False},
    "values first": {"state_v_first": True},
    "scale": {"scale": -0.3},
    "grouped values": {"heads": 2, "group": 2},
    "packed": {"lengths": [70, 3, 64]},
    "as given": {"use_qk_l2norm_in_kernel": False},
}


# lengths, state indices, accepted tokens
POOL_CALLS = {
    "one index each": ([1, 1], [4, 2], None),
    "padding": ([1, 1], [-1, 3], None),
    "past the pool": ([1, 1], [8, 2**31 - 1], None),
    "several tokens, one index": ([3, 0, 2], [5, 1, 0], None),
    "an index a token": ([3, 3], [[0, 1, 2], [5, 4, 3]], None),
    "speculative": ([3, 2], [[0, 1, 2], [5, 4, 3]], [2, 3]),
    "none or too many accepted": ([2, 2], [[6, 1], [5, 4]], [0, 99]),
    "padded tokens": ([3, 3], [[0, 1, -1], [-1, 4, 3]], [1, 1]),
    "more tokens than indices": ([3, 1], [[0, 1], [4, 3]], None),
}


SUMMARY_LAYOUTS = {
    "rows": {"batch": 2, "length": 70, "heads": 1},
    "packed, grouped": {"lengths": [5, 0, 30], "heads": 1, "group": 2, "state_v_first": True},
    "no tokens": {"batch": 2, "length": 0},
    "no sequences": {"lengths": []},
    "no rows": {"batch": 0},
}


SMALL = {"heads": 1, "K": 16, "V": 32}

FUSED = {"use_gate_in_kernel": True, "lower_bound": -5.0, "A_log": None, "use_beta_sigmoid_in_kernel": True}
# As a model calls the gated delta rule.
GDN_FUSED = {"group": 2, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


def small_fused_gdn_case(*sizes, **options):
    """With two value heads, too few to hold the gate's parameters to the oracle."""
    return gdn_case(*sizes, A_log=torch.tensor([0.5, -0.5], device=DEVICE), **SMALL | GDN_FUSED | options)


def update(x, weight, bias, initial_state, **others):
    return gattn.causal_conv1d_update(x, initial_state.clone(), weight=weight, bias=bias, activation="silu")


def with_states(**case):
    o, _, states = gattn.chunk_kda(**case, return_intermediate_states=True)
    return o, states


def at_positions(op):
    """The state before the first token, in place of the final states."""
    return lambda **case: op(**case, state_positions=case["q"].new_zeros(2, dtype=torch.int32))[::2]


def prefill(op):
    """On a copy of the states as the pool, which the sequences take in reverse."""

    def call(initial_state, **case):
        state_indices = torch.arange(len(initial_state), device=initial_state.device).flip(0)
        return op(**case, initial_state=initial_state.clone(), ssm_state_indices=state_indices)

    return call


def merge(**case):
    return gattn.merge_summaries(**case, reverse=True), None


# function, inputs, whether it has a backward
CALLS = {
    "chunk": (gattn.chunk_kda, lambda: kda_case(2, 9, heads=1), True),
    "chunk, packed": (gattn.chunk_kda, lambda: kda_case(lengths=[4, 5], group=2, **SMALL, **FUSED), True),
    "chunk states": (with_states, lambda: kda_case(2, 9, **SMALL), False),
    "chunk pool": (prefill(KDA.chunk), lambda: kda_case(lengths=[4, 5], **SMALL), False),
    "comba positions": (at_positions(COMBA.chunk), lambda: comba_case(2, 9, **SMALL), False),
    "gdn pool, positions": (at_positions(prefill(GDN.chunk)), lambda: gdn_case(lengths=[4, 5], **SMALL), False),
    "recurrent": (gattn.fused_recurrent_kda, lambda: kda_case(2, 1, **SMALL), False),
    "pool": (KDA.pooled, lambda: kda_case(lengths=[1, 2], **SMALL), False),
    "comba": (gattn.chunk_comba, lambda: comba_case(lengths=[9], group=2, **SMALL), True),
    "recurrent comba": (gattn.fused_recurrent_comba, lambda: comba_case(2, 1, **SMALL), False),
    "comba pool": (COMBA.pooled, lambda: comba_case(lengths=[1, 2], **SMALL), False),
    "gdn": (GDN.chunk, lambda: small_fused_gdn_case(lengths=[9]), True),
    "recurrent gdn": (GDN.recurrent, lambda: gdn_case(2, 1, **SMALL), False),
    "gdn pool": (GDN.pooled, lambda: small_fused_gdn_case(lengths=[1, 2]), False),
    "summary": (KDA.summary, lambda: kda_case(lengths=[4, 5], **SMALL), False),
    "comba summary": (COMBA.summary, lambda: comba_case(1, 9, **SMALL), False),
    "gdn summary": (GDN.summary, lambda: gdn_case(1, 9, **SMALL), False),
    "merge": (merge, merge_case, False),
    "conv": (gattn.causal_conv1d, lambda: conv_case(length=6), True),
    "conv, packed": (gattn.causal_conv1d, lambda: conv_case(lengths=[2, 5]), True),
    "update": (update, lambda: conv_case(length=1), False),
}


def similar_keys_case(length, noise, beta, make=kda_case, heads=2):
    """Keys around one direction, with almost no decay. A beta near 2 reflects the state, so errors never fade."""
    case = make(length=length, heads=heads, K=128, V=128, initial_state=None, output_final_state=False)
    direction = case["k"][:, :1].float()
    case |= {name: (direction + noise * case[name].float()).bfloat16() for name in case.keys() & {"k", "p"}}
    case["q"] = (direction + case["q"].float()).bfloat16()
    return case | {"beta": torch.full_like(case["beta"], beta), "g": case["g"] * 1e-3}


def repeated_key_case(length, noise, make=kda_case):
    case = similar_keys_case(length, noise, 0.99, make)
    return case | {name: case["k"].clone() for name in case.keys() & {"q", "p"}}
