"""The benchmark's fixed cases and their inputs. Add cases, but never drop, shrink or reshape one."""

import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

HEAD_SIZE = 128
GATES = ("mixed", "strong")
BOUNDED_FLA = "fla, g ≥ −5"  # fla is faster when it is told so, and it holds for both kinds of gate

Inputs = dict[str, Any]


class Case(NamedTuple):
    name: str
    batch: int
    lengths: tuple[int, ...]  # several are packed into one row
    heads: int
    dtype: torch.dtype = torch.bfloat16
    family: str = "kda"
    head_size: int = HEAD_SIZE
    normalize: bool = True  # in the op. Otherwise q and k come already normalised
    forward_only: bool = False


CHUNK_CASES = (
    Case("B1 T8192 H32", 1, (8192,), 32),
    Case("B8 T2048 H32", 8, (2048,), 32),
    Case("Packed, H32", 1, (1300, 547, 2048, 963, 271, 3063), 32),
    Case("B1 T8192 H96", 1, (8192,), 96),
    Case("B1 T65536 H8", 1, (65536,), 8),
)
FP16_CASE = Case("B1 T8192 H32 in fp16", 1, (8192,), 32, torch.float16)
OTHER_SHAPES = (
    Case("B1 T8192 H32, already normalised", 1, (8192,), 32, normalize=False, forward_only=True),
    Case("B1 T8192 H64 of 64", 1, (8192,), 64, head_size=64, forward_only=True),
    Case("B1 T8192 H32 of 96", 1, (8192,), 32, head_size=96, forward_only=True),
    Case("B1 T8192 H4", 1, (8192,), 4, forward_only=True),
    Case("B1 T8192 H8", 1, (8192,), 8, forward_only=True),
)
SMALL_CASE = Case("B1 T512 H32", 1, (512,), 32)
DECODE_CASES = (Case("Decode B1 H32", 1, (1,), 32), Case("Decode B128 H32", 128, (1,), 32))
COMBA_CASES = tuple(case._replace(family="comba") for case in CHUNK_CASES if case.heads != 96)
COMBA_DECODE_CASES = tuple(case._replace(family="comba") for case in DECODE_CASES)


class LayerCase(NamedTuple):
    name: str
    op: str
    shapes: tuple[tuple[int, ...], ...]  # of the bf16 inputs. The last is the weight

    def least_bytes(self, part: str) -> int:
        """The forward reads the inputs and writes y. The backward reads them and dy, and writes their gradients."""
        inputs = len(self.shapes) - 1
        return 2 * math.prod(self.shapes[0]) * (inputs + 1 if part == "forward" else 3 * inputs + 2)


LAYER_CASES = (
    LayerCase("Convolution T8192 D4096", "causal_conv1d", ((1, 8192, 4096), (4096, 4))),
    LayerCase("Convolution T8192 D12288", "causal_conv1d", ((1, 8192, 12288), (12288, 4))),
    LayerCase("Gated norm T8192 H32", "rms_norm_gated", ((1, 8192, 32, 128), (1, 8192, 32, 128), (128,))),
)


def leaf_names(inputs: Inputs) -> list[str]:
    return [name for name in ("q", "k", "v", "g", "beta", "p") if name in inputs]


def delta_inputs(case: Case, gates: str = "mixed") -> Inputs:
    """Gates are fp32. Under mixed gates some channels, or some heads, remember for thousands of tokens."""
    torch.manual_seed(0)
    shape = (case.batch, sum(case.lengths), case.heads, case.head_size)
    inputs: Inputs = {name: torch.randn(shape, device="cuda", dtype=case.dtype) for name in "qkv"}
    gate_shape = shape if case.family == "kda" else shape[:3]
    rates = torch.logspace(-4, 0, gate_shape[-1], device="cuda") if gates == "mixed" else 5
    if case.family != "kda" and gates == "mixed":
        rates = rates.flip(0)  # the head that is checked is the last
    inputs["g"] = -rates * torch.randn(gate_shape, device="cuda").sigmoid()
    inputs["beta"] = torch.randn(shape[:3], device="cuda").sigmoid().to(case.dtype)
    if case.family == "comba":
        inputs["p"] = inputs["k"] + torch.randn_like(inputs["k"]) / 2
    if not case.normalize:
        inputs |= {name: F.normalize(inputs[name].float(), dim=3).to(case.dtype) for name in "qk"}
        inputs["use_qk_l2norm_in_kernel"] = False
    if len(case.lengths) > 1:
        inputs["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32, device="cuda")
    return inputs
