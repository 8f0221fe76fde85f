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
    key_size: int = kda.HEAD_SIZE
    value_size: int = kda.HEAD_SIZE
    normalize: bool = False  # in the op. Otherwise q and k come already normalised
    forward_only: bool = False

    @property
    def name(self) -> str:
        groups = f"/{self.value_heads}" if self.value_heads > self.key_heads else ""
        sizes = "" if self.key_size == self.value_size == kda.HEAD_SIZE else f" of {self.key_size}/{self.value_size}"
        norm = ", normalised in the op" if self.normalize else ""
        return f"B{self.batch} T{self.length} H{self.key_heads}{groups}{sizes}{norm}"


CHUNK_CASES = (
    Case(1, 8192, 32, 32),
    Case(8, 2048, 32, 32),
    Case(1, 65536, 8, 8),
    Case(1, 8192, 16, 32),
    Case(8, 2048, 16, 32),
)
NORMALIZING_CASES = tuple(case._replace(normalize=True, forward_only=True) for case in CHUNK_CASES)
OTHER_SHAPES = (
    Case(1, 8192, 30, 30, key_size=96, value_size=192, forward_only=True),  # OLMo Hybrid's
    Case(1, 8192, 4, 4, forward_only=True),
    Case(1, 8192, 8, 8, forward_only=True),
)
DECODE_CASES = tuple(case._replace(family=FAMILY) for case in kda.DECODE_CASES)
COMBA = "gattn's Comba"  # `chunk_comba` on the same inputs, with a copy of k as p

TOKENS, CONTEXT = 8192, 1024
BLOCK, MODEL = "Qwen3.5's linear-attention block", "Qwen3.5, 8 layers"
# With fla installed, transformers runs its delta rule. *Throughout* adds its convolution and gated norm.
MODEL_CONTENDERS = ("gattn", "fla installed", "fla throughout")


def chunk_inputs(case: Case) -> kda.Inputs:
    """The first heads remember for thousands of tokens."""
    torch.manual_seed(0)

    def normal(heads: int, *size: int) -> torch.Tensor:
        return torch.randn(case.batch, case.length, heads, *size, device="cuda")

    def keys() -> torch.Tensor:
        x = normal(case.key_heads, case.key_size)
        return (x if case.normalize else F.normalize(x, dim=3)).bfloat16()

    return {
        "q": keys(),
        "k": keys(),
        "v": normal(case.value_heads, case.value_size).bfloat16(),
        "g": -torch.logspace(-4, 0, case.value_heads, device="cuda") * normal(case.value_heads).sigmoid(),
        "beta": normal(case.value_heads).sigmoid().bfloat16(),
        "use_qk_l2norm_in_kernel": case.normalize,
    }
