"""Where a batch's documents begin. This is the one place that decodes the ways in which a batch says so.

In order of precedence:

1. Offsets, in `cu_seqlens` or `cu_seq_lens_q`.
2. `seq_idx` [B, T], each token's document.
3. A 4-D `attention_mask`, in which a document's first token sees no earlier one.
4. A 2-D `attention_mask` that numbers the documents, as in 1 1 2 2 2 0, or `position_ids` that restart.

A *real* token is one that is not padding. Each token is compared with the last real one before it, so the values at
padding never matter.
"""

from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.utils.checks import check_shape
from ...ops.utils.private import assert_on_device
from ..calls import can_sync
from .offsets import given_offsets

# Other trainers' names for the documents' lengths or numbers. Their layouts differ, so they are not decoded.
FOREIGN_KEYWORDS = (
    *("packed_seq_lengths", "packed_seq_params", "seq_lengths", "seq_lens", "doc_lens", "sequence_id"),
    *("cu_seq_lens", "cu_seqlens_q", "cu_seq_lens_k"),
)


class Documents(NamedTuple):
    offsets: Tensor  # [N + 1], through the rows laid end to end
    real: Tensor  # bool [B, T]
    first: Tensor  # bool [B, T]: each document's first real token

    @property
    def is_one_a_row(self) -> bool:
        return self.offsets.shape[0] - 1 == self.real.shape[0]

    def numbers(self) -> Tensor:
        """[B, T]: each token's document in its row, from 1. Padding counts with the document before it."""
        return self.first.cumsum(1)

    def ranks(self) -> Tensor:
        """[B, T]: the number of real tokens before each in its document."""
        before = self.real.cumsum(1) - self.real.long()
        return before - (before * self.first).cummax(1).values

    def in_one_row(self) -> "Documents":
        return Documents(self.offsets, self.real.reshape(1, -1), self.first.reshape(1, -1))


class Layout(NamedTuple):
    documents: Documents | None  # None if the batch is not packed
    is_padded: bool = False  # whether the mask hides any token, cached ones included
    has_holes: bool = False  # whether any document has padding before one of its tokens


def find_layout(tokens: Tensor, mask: Any, positions: Tensor | None, kwargs: dict[str, Any]) -> Layout | None:
    """It syncs at most once, and not at all given offsets and no mask.

    None means that the batch is not packed, and that this was settled without a sync.
    """
    rows, length = tokens.shape[:2]
    offsets, padding = given_offsets(kwargs, tokens.device), padding_mask(mask, tokens)
    real = tokens.new_ones(rows, length, dtype=torch.bool) if padding is None else padding[:, -length:]
    if offsets is not None:
        return _layout_of_offsets(offsets, real, padding)
    restarts = _restarts(real, mask, positions, kwargs)
    if restarts is None:
        return None
    if not can_sync(tokens):  # the number of documents is a shape
        assert_on_device(~restarts.any(), "gattn: a compiled or captured model needs cu_seq_lens_q for packing")
        return None

    starts = F.pad(restarts[:, 1:], (1, 0), value=True)
    first = _first_real(starts, real)
    facts = restarts.sum(), ~(real if padding is None else padding).all(), _has_holes(starts, real)
    count, is_padded, has_holes = torch.stack(facts).tolist()
    if count == 0:
        return Layout(None, bool(is_padded))
    numbers = starts.flatten().cumsum(0)
    offsets = torch.searchsorted(numbers, torch.arange(1, rows + count + 2, device=real.device), out_int32=True)
    return Layout(Documents(offsets, real, first), bool(is_padded), bool(has_holes))


def padding_mask(mask: Any, tokens: Tensor) -> Tensor | None:
    """Bool [B, at least T], which ends with this call's tokens, from any form of mask. None if it shows no padding."""
    rows, length = tokens.shape[:2]
    if isinstance(mask, dict):  # the layers' own masks, by the kind of layer
        counts = mask.get("indexed_attention", mask.get("compression"))
        if counts is not None:
            return padding_mask(torch.atleast_2d(counts)[:, -length - 1 :].diff() > 0, tokens)
        if "window" in mask:
            return padding_mask(mask["window"][..., -1] >= 0, tokens)
        kinds = [kind for kind in ("linear_attention", "sliding_attention") if kind in mask]
        return padding_mask(mask[kinds[0]], tokens) if kinds else None
    if _is_square(mask, length):
        return visible(mask).any(1).diagonal(dim1=1, dim2=2).to(tokens.device).expand(rows, -1)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask.to(tokens.device, torch.bool).expand(rows, -1)
    return None


def visible(mask: Tensor) -> Tensor:
    """A dense mask as booleans. A float one is added to the logits."""
    return mask > -1000 if mask.is_floating_point() else mask.bool()


def _is_square(mask: Any, length: int) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2] == length and mask.shape[3] == length


def _layout_of_offsets(offsets: Tensor, real: Tensor, padding: Tensor | None) -> Layout:
    """Tokens outside the offsets count as padding."""
    (rows, length), total = real.shape, real.numel()
    bounds, tokens = offsets.long().clamp(0, total), torch.arange(total, device=real.device).view(rows, length)
    starts = real.new_zeros(total + 1).index_fill_(0, bounds, True)[:total].view(rows, length)
    covered = (tokens >= bounds[:1]) & (tokens < bounds[-1:])
    layout = Layout(Documents(offsets, real & covered, _first_real(starts, real & covered)), padding is not None, True)
    if padding is None:
        layout = layout._replace(has_holes=False)
    elif can_sync(real):
        # With a mask, FlashAttention's offsets skip the padding, and so stand for other tokens than they do here.
        facts = bounds[-1], (real & ~covered).any(), ~padding.all(), _has_holes(starts, real)
        end, is_cut_short, is_padded, has_holes = torch.stack(facts).tolist()
        if is_padded and is_cut_short:
            raise ValueError(
                f"the packed offsets end at {end}, expected {rows} rows × {length} tokens, padding included"
            )
        layout = layout._replace(is_padded=bool(is_padded), has_holes=bool(has_holes))
    else:
        assert_on_device(padding.all() | ~(real & ~covered).any(), "gattn: the packed offsets must count padding")
    in_order = (bounds.diff() >= 0).all() & (starts | ~covered)[:, 0].all()
    assert_on_device(in_order, "gattn: the packed offsets must not decrease, and each row must begin a document")
    return layout


def _restarts(real: Tensor, mask: Any, positions: Tensor | None, kwargs: dict[str, Any]) -> Tensor | None:
    """[B, T]: the real tokens that begin a document, but for each row's first. None if nothing could say so."""
    length, signs = real.shape[1], []
    if (seq_idx := kwargs.get("seq_idx")) is not None:
        check_shape("seq_idx", seq_idx, "[B, T]", (1 if seq_idx.shape[0] == 1 else real.shape[0], length))
        signs = [_changes(seq_idx, real)]
    elif _is_square(mask, length):
        signs = [~visible(mask).any(1).tril(-1).any(2).to(real.device)]
    elif not (isinstance(mask, Tensor) and mask.ndim == 4):  # over a cache, such a mask may be a tree of drafts
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.dtype != torch.bool:
            signs.append(_changes(mask[:, -length:], real))
        if positions is not None:
            signs.append(_position_restarts(positions, real))
        elif foreign := [name for name in FOREIGN_KEYWORDS if kwargs.get(name) is not None]:
            raise ValueError(
                f"got {foreign[0]}, which gattn does not read: "
                "mark the packed documents with cu_seq_lens_q, or with position_ids that restart"
            )
    return reduce(torch.logical_or, signs) & real & (_previous_real(real) >= 0) if signs else None


def _position_restarts(positions: Tensor, real: Tensor) -> Tensor:
    """A position restarts if it falls, or repeats the row's lowest, as after a document of one token.

    Positions [3, B, T] have an image's three axes, and must restart on all of them. Inside an image, one always grows.
    [4, B, T] has the text's positions first.
    """
    axes = positions.to(real.device).reshape(-1, *torch.atleast_2d(positions).shape[-2:])
    axes = (axes[:1] if axes.shape[0] == 4 else axes).expand(-1, *real.shape)
    before = at_previous_real(axes, real)
    lowest = axes.where(real, axes.max()).amin(2, keepdim=True)
    return ((axes < before) | ((axes == before) & (axes == lowest))).all(0)


def _previous_real(real: Tensor) -> Tensor:
    """[B, T]: the last real token before each, or −1."""
    own = torch.arange(real.shape[1], device=real.device).where(real, -1)
    return F.pad(own.cummax(1).values, (1, -1), value=-1)


def at_previous_real(x: Tensor, real: Tensor) -> Tensor:
    """x [..., B, T] at the last real token before each. Where there is none, at the row's first token."""
    return x.gather(-1, _previous_real(real).clamp_min(0).expand(x.shape))


def _changes(numbers: Tensor, real: Tensor) -> Tensor:
    numbers = numbers.to(real.device).expand(real.shape)
    return numbers != at_previous_real(numbers, real)


def _first_real(starts: Tensor, real: Tensor) -> Tensor:
    return real & (_changes(starts.cumsum(1), real) | (_previous_real(real) < 0))


def _has_holes(starts: Tensor, real: Tensor) -> Tensor:
    return (real & ~starts)[:, 1:].logical_and(~real[:, :-1]).any()
