"""What training keeps from the forward for the backward, beside the inputs. The backward recomputes the rest.

- A copy of the initial state, which a cache may overwrite with the final one before the backward runs.
- The segments' transitions and start states, unless they are large for so few tokens.
- For KDA on Hopper, its `CompactTerms`, which take longer to make than a scan. Their gates replace g. A fused gate's
  gradient needs the raw g, so there the gates are made again.

That is less than fla keeps, which is T for each chunk, and for KDA the scores too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.segments import Segments
from ..common.workspace import CompactTerms, new_compact_terms
from ..cp.exchange import Link
from ..fused.forward import has_fused_shape
from ..utils.autograd import as_allocated
from ..utils.hopper import has_gluon
from ..utils.op import PLAIN_TENSORS, is_traced
from ..utils.private import is_exporting
from ..utils.tiles import has_aligned_strides, is_aligned
from .family import Family
from .segmented import Merged, leading_segments, new_merged, segments_for

MOST_SEGMENT_BYTES = 92  # for each token and head. With KDA's terms, 256


class Training(NamedTuple):
    """What decides a call's `Keeping`, beside its shapes and the card. An op and its fake can't both find it out."""

    keeps: bool  # anything at all. Otherwise the backward makes everything again
    looks_aligned: bool  # for the fused kernels. Inputs that only look so are copied
    has_static_sizes: bool  # or else segments aren't kept: each choice of them would be another compiled graph


NOT_TRAINING = Training(False, False, False)


def describe_training(inputs: DeltaInputs) -> Training:
    if is_exporting():  # it would have to guard the kept tensors' sizes
        return NOT_TRAINING
    tiles = [x for x in (inputs.q, inputs.k, inputs.v, inputs.p) if x is not None]
    has_addresses = not is_traced() and PLAIN_TENSORS.issuperset(map(type, tiles))
    aligned = all(is_aligned(x) if has_addresses else has_aligned_strides(x) for x in tiles)
    if not torch.compiler.is_compiling():
        return Training(True, aligned, True)
    sizes = (*inputs.q.shape[:2], inputs.sequences.total)
    return Training(True, aligned, all(torch.fx.experimental.symbolic_shapes.has_static_value(size) for size in sizes))


class Keeping(NamedTuple):
    """What a call keeps."""

    segments: Segments | None
    terms: int  # this many of the first fields of `CompactTerms`

    @property
    def needs_fused_kernels(self) -> bool:
        return self.terms > 0 or (self.segments is not None and self.segments.leads > 0)


class Kept(NamedTuple):
    merged: Merged | None
    terms: tuple[Tensor, ...]


def plan_keeping(family: Family, inputs: DeltaInputs, link: Link, training: Training) -> Keeping:
    if not training.keeps:
        return Keeping(None, 0)
    is_fused = training.looks_aligned and has_fused_shape(inputs) and has_gluon()
    segments = None
    if link.group is not None:  # between ranks, finding them again would take an exchange
        segments = segments_for(inputs, link)
    elif training.has_static_sizes:
        segments = segments_for(inputs, link) or (leading_segments(inputs) if is_fused else None)
    if segments is not None and link.group is None:
        rows, key_size, value_size = segments.rows(inputs.sequences), inputs.q.shape[3], inputs.v.shape[3]
        size = 4 * key_size * ((rows - segments.leads) * key_size + rows * value_size)
        segments = segments if size <= MOST_SEGMENT_BYTES * inputs.sequences.tokens else None
    has_terms = is_fused and family.prepare_fused is not None
    return Keeping(segments, len(CompactTerms._fields) - inputs.fuses_gate if has_terms else 0)


def flatten(
    keeping: Keeping, initial_state: Tensor | None, merged: Merged | None, terms: CompactTerms | None
) -> list[Tensor]:
    copy = () if initial_state is None else (initial_state.clone(memory_format=torch.contiguous_format),)
    return [*copy, *(merged[1:] if merged and keeping.segments else ()), *(terms or ())[: keeping.terms]]


def new_kept(keeping: Keeping, inputs: DeltaInputs, initial_state: Tensor | None, link: Link) -> list[Tensor]:
    merged = None if keeping.segments is None else new_merged(inputs, keeping.segments, link)
    return flatten(keeping, initial_state, merged, new_compact_terms(inputs) if keeping.terms else None)


def unflatten(keeping: Keeping, tensors: list[Tensor]) -> Kept:
    """`tensors` are those after the initial state."""
    count = 0 if keeping.segments is None else len(Merged._fields) - 1
    if len(tensors) != count + keeping.terms:
        raise RuntimeError("the forward ran with the Hopper kernels on and the backward with them off, or the reverse")
    tensors = [as_allocated(x) for x in tensors]
    merged = None if keeping.segments is None else Merged(keeping.segments, *tensors[:count])
    return Kept(merged, tuple(tensors[count:]))


def replaces_g(tensors: list[Tensor]) -> bool:
    """Whether the gates are among them. Nothing else is in fp16 with three dimensions."""
    return bool(tensors) and tensors[-1].dtype == torch.float16 and tensors[-1].ndim == 3
