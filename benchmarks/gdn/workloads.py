"""The fixed cases and their inputs. Add cases, but never drop, shrink or reshape one."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from kda import workloads as kda

FAMILY = "gated_delta_rule"


class Case(NamedTuple):
    batch: int
    length: int
    key_heads: int
    value_heads: int

    @property
    def name(self) -> str:
        groups = f"/{self.value_heads}" if self.value_heads > self.key_heads else ""
        return f"B{self.batch} T{self.length} H{self.key_heads}{groups}"


CHUNK_CASES = (
    Case(1, 8192, 32, 32),
    Case(8, 2048, 32, 32),
    Case(1, 65536, 8, 8),
    Case(1, 8192, 16, 32),
    Case(8, 2048, 16, 32),
)
DECODE_CASES = tuple(case._replace(family=FAMILY) for case in kda.DECODE_CASES)
OP_CONTENDERS = ("gattn", "fla", "gattn's Comba")

TOKENS, CONTEXT = 8192, 1024
BLOCK, MODEL = "Qwen3.5's linear-attention block", "Qwen3.5, 8 layers"
# With fla installed, transformers runs its delta rule. *Throughout* adds its convolution and gated norm.
MODEL_CONTENDERS = ("gattn", "fla installed", "fla throughout")


def chunk_inputs(case: Case) -> kda.Inputs:
    """q and k are already normalised. The first heads remember for thousands of tokens."""
    torch.manual_seed(0)

    def normal(heads: int, *size: int) -> torch.Tensor:
        return torch.randn(case.batch, case.length, heads, *size, device="cuda")

    inputs = {name: F.normalize(normal(case.key_heads, kda.HEAD_SIZE), dim=3).bfloat16() for name in "qk"}
    return inputs | {
        "v": normal(case.value_heads, kda.HEAD_SIZE).bfloat16(),
        "g": -torch.logspace(-4, 0, case.value_heads, device="cuda") * normal(case.value_heads).sigmoid(),
        "beta": normal(case.value_heads).sigmoid().bfloat16(),
    }
