"""The fixed cases and their inputs. Add cases, but never drop, shrink or reshape one."""

from typing import NamedTuple

import torch
from torch import Tensor

STREAMS = 4
# The tensors [tokens, D] that each op must read or write. A training step is `pre`, then `post` of its collapsed
# output: the forward reads x and writes the streams, and the backward reads x and their gradient and writes dx.
FLOOR_PASSES = {"pre": 5, "post": 9, "post_pre": 10, "head": 5, "post_backward": 14, "training": 20}
WITH_GRADIENTS = ("post_backward", "training")


class Case(NamedTuple):
    name: str
    tokens: int
    width: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def decodes(self) -> bool:
        return self.tokens <= 32

    @property
    def ops(self) -> list[str]:
        return [op for op in FLOOR_PASSES if not (op in WITH_GRADIENTS and self.decodes)]

    def least_bytes(self, op: str) -> int:
        return FLOOR_PASSES[op] * self.tokens * self.width * self.dtype.itemsize


CASES = (
    Case("T8192 D4096", 8192, 4096),
    Case("T8192 D7168", 8192, 7168),
    Case("T8192 D4096 in fp32", 8192, 4096, torch.float32),
    Case("T1 D4096", 1, 4096),
    Case("T32 D4096", 32, 4096),
    Case("T1 D7168", 1, 7168),
    Case("T32 D7168", 32, 7168),
)


class Inputs(NamedTuple):
    y: Tensor
    x: Tensor
    post: Tensor
    comb: Tensor
    fn: Tensor
    scale: Tensor
    base: Tensor


def hc_inputs(case: Case) -> Inputs:
    """All but the streams are fp32. fn has the spread that transformers initialises it with."""
    torch.manual_seed(0)
    n, rows = STREAMS, STREAMS * (STREAMS + 2)
    with torch.device("cuda"):
        return Inputs(
            y=torch.randn(case.tokens, case.width, dtype=case.dtype),
            x=torch.randn(case.tokens, n, case.width, dtype=case.dtype),
            post=2 * torch.rand(case.tokens, n),
            comb=torch.randn(case.tokens, n, n).softmax(-1),
            fn=0.02 * torch.randn(rows, n * case.width),
            scale=torch.ones(3),
            base=torch.randn(rows),
        )
