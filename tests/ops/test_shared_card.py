"""The Hopper kernels give the same bits while another process takes turns on the card, and so interrupts them."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from helpers.support import gattn

pytestmark = pytest.mark.gpu

NEIGHBOUR = """
import os, torch
x, parent = torch.ones(4096, 4096, device="cuda"), os.getppid()
print((x @ x).sum(), flush=True)
while os.getppid() == parent:
    (x @ x).sum().item()
"""
QUERIES, KEYS, TOPK, CALLS = 4096, 8192, 1024, 40


@contextmanager
def busy_neighbour():
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
            assert process.poll() is None
        finally:
            process.kill()


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def attention_inputs(heads):
    return normal(QUERIES, heads, 576), normal(KEYS, 576), torch.randint(KEYS, (QUERIES, TOPK), device="cuda").int()


def loss():
    q, kv, indices = attention_inputs(128)
    indexer, lse = (normal(QUERIES, 64, 128), normal(KEYS, 128), normal(QUERIES, 64).float() / 90), normal(QUERIES, 128)
    return lambda: [gattn.indexer_kl_loss(*indexer, indices, q, kv, lse=lse.float() + 8)]


def attention(heads, trains_keys):
    """The keys' gradient is summed in no fixed order, and is not compared."""
    q, kv, indices = attention_inputs(heads)
    leaves = [x.requires_grad_() for x in ((q, kv) if trains_keys else (q,))]

    def call():
        out = gattn.sparse_attention(q, kv, indices, value_dim=512)
        return out, torch.autograd.grad(out, leaves, out)[0]

    return call


def delta_rule(op, *gate_size):
    gates, beta = -normal(1, 8192, 32, *gate_size).float().sigmoid() / 10, normal(1, 8192, 32).sigmoid()
    leaves = [x.requires_grad_() for x in (*(normal(1, 8192, 32, 128) for _ in "qkv"), gates, beta)]

    def call():
        o, _ = op(*leaves, use_qk_l2norm_in_kernel=True)
        return o, *torch.autograd.grad(o, leaves, o)

    return call


CASES = {
    "loss": loss,
    "attention": lambda: attention(64, trains_keys=True),
    "attention with few heads and frozen keys": lambda: attention(16, trains_keys=False),
    "kda": lambda: delta_rule(gattn.chunk_kda, 128),
    "gdn": lambda: delta_rule(gattn.chunk_gated_delta_rule),
}


@pytest.mark.parametrize("make_call", CASES.values(), ids=CASES)
def test_an_interrupted_call_gives_the_same_bits(make_call):
    torch.manual_seed(0)
    call = make_call()
    first = call()
    with busy_neighbour():
        # No sync between the calls, or each would begin with a turn of its own and end before the next switch.
        differences = torch.stack([(x != y).any() for _ in range(CALLS) for x, y in zip(call(), first, strict=True)])
        assert not differences.any()
