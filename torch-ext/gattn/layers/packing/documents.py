"""Where a batch's documents begin. This is the one place that decodes the ways in which a batch says so.

In order of precedence:

1. Offsets, in `cu_seqlens` or `cu_seq_lens_q`.
2. `seq_idx` [B, T], each token's document.
3. `position_ids` that restart, or the `attention_mask`. A 2-D one may number the documents, as in 1 1 2 2 2 0. In a 4-D
   one, a document's first token sees no earlier one.

A *real* token is one that is not padding. Each token is compared with the last real one before it, so the values at
padding never matter.
"""

from functools import reduce
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.utils.checks import check_shape
from ...ops.utils.private import assert_on_device
from ..calls import cached_length, can_sync, is_2d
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


class RealTokens(NamedTuple):
    mask: Tensor  # bool [B, T]
    previous: Tensor  # [B, T]: the last real token before each, or −1

    def follow_another(self) -> Tensor:
        """Bool [B, T]: the real tokens, but for each row's first."""
        return self.mask & (self.previous >= 0)

    def at_previous(self, x: Tensor) -> Tensor:
        """x [..., B, T] at the last real token before each. Where there is none, at the row's first token."""
        return x.gather(-1, self.previous.clamp_min(0).expand(x.shape))

    def changes(self, numbers: Tensor) -> Tensor:
        numbers = numbers.to(self.mask.device).expand(self.mask.shape)
        return numbers != self.at_previous(numbers)

    def first_after(self, starts: Tensor) -> Tensor:
        """Bool [B, T]: the first real token of each document that `starts` marks."""
        return self.mask & (self.changes(starts.cumsum(1)) | (self.previous < 0))


def real_tokens_of(mask: Tensor) -> RealTokens:
    own = torch.arange(mask.shape[1], device=mask.device).where(mask, -1)
    return RealTokens(mask, F.pad(own.cummax(1).values, (1, -1), value=-1))


class Layout(NamedTuple):
    documents: Documents | None  # None if the batch is not packed
    is_padded: bool = False  # whether the mask hides any token, cached ones included
    has_holes: bool = False  # whether any document has padding before one of its tokens


def find_layout(tokens: Tensor, inputs: dict[str, Any], cache: Any) -> Layout | None:
    """From a text model's inputs, by name. It syncs at most once, and not at all given offsets and no mask.

    None means that the batch is not packed, and that this was settled without a sync.
    """
    (rows, length), mask = tokens.shape[:2], inputs.get("attention_mask")
    offsets, padding = given_offsets(inputs, tokens.device), padding_mask(mask, tokens)
    real = tokens.new_ones(rows, length, dtype=torch.bool) if padding is None else padding[:, -length:]
    if offsets is not None:
        return _layout_of_offsets(offsets, real, padding)
    if (positions := inputs.get("position_ids")) is not None and positions.shape[-1] == 1:
        inputs = inputs | {"position_ids": None}  # broadcast over a row, it tells no tokens apart
    if not _could_mark_documents(inputs, length):
        _refuse_foreign_keywords(inputs, rows)
        return None
    real_tokens = real_tokens_of(real)
    restarts = _restarts(real_tokens, inputs)
    restarts_after_cache = _restarts_after_cache(real, padding, inputs, cache)
    if not can_sync(tokens):  # the number of documents is a shape
        message = "gattn: a compiled or captured model needs cu_seq_lens_q for packing"
        assert_on_device(~(restarts.any() | restarts_after_cache), message)
        return None

    starts = F.pad(restarts[:, 1:], (1, 0), value=True)
    hides_a_token = ~(real if padding is None else padding).all()
    facts = restarts.sum(), restarts_after_cache, hides_a_token, _has_holes(starts, real)
    count, abandons_cache, is_padded, has_holes = torch.stack(facts).tolist()
    if abandons_cache:
        raise ValueError("a new document begins with this call, and the cache holds an earlier one: use a new cache")
    if count == 0:
        _refuse_foreign_keywords(inputs, rows)
        return Layout(None, bool(is_padded))
    numbers = starts.flatten().cumsum(0)
    offsets = torch.searchsorted(numbers, torch.arange(1, rows + count + 2, device=real.device), out_int32=True)
    return Layout(Documents(offsets, real, real_tokens.first_after(starts)), bool(is_padded), bool(has_holes))


def _refuse_foreign_keywords(inputs: dict[str, Any], rows: int) -> None:
    """For a batch in which nothing else shows packing. One length for each row is no sign of it either."""
    for name in FOREIGN_KEYWORDS:
        if (value := inputs.get(name)) is None:
            continue
        if _count_numbers(value) > rows + name.startswith("cu_") or name == "packed_seq_params":
            raise ValueError(
                f"got {name}, which gattn does not read: "
                "mark the packed documents with cu_seq_lens_q, or with position_ids that restart"
            )


def _count_numbers(value: Any) -> int:
    """In a tensor, or in nested lists of tensors and numbers."""
    if isinstance(value, list | tuple):
        return sum(_count_numbers(item) for item in value)
    return value.numel() if isinstance(value, Tensor) else 1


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
    if is_2d(mask):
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
    # With a mask, FlashAttention's offsets skip the padding, and so stand for other tokens than they do here.
    is_cut_short, is_padded, has_holes = (real & ~covered).any(), padding is not None, padding is not None
    if padding is not None and can_sync(real):
        facts = bounds[-1], is_cut_short, ~padding.all(), _has_holes(starts, real)
        end, is_short, is_padded, has_holes = torch.stack(facts).tolist()
        if is_padded and is_short:
            raise ValueError(
                f"the packed offsets end at {end}, expected {rows} rows × {length} tokens, padding included"
            )
    elif padding is not None:
        assert_on_device(padding.all() | ~is_cut_short, "gattn: the packed offsets must count padding")

    fit = (bounds.diff() >= 0).all() & (starts | ~covered)[:, 0].all()
    if offsets.shape[0] - 1 > rows:
        fit &= offsets[-1] <= total
    message = (
        "gattn: the packed offsets must not decrease, each row must begin a document, and they must be this call's"
    )
    assert_on_device(fit, message)
    real = real & covered
    return Layout(Documents(offsets, real, real_tokens_of(real).first_after(starts)), bool(is_padded), bool(has_holes))


def with_open_end(documents: Documents, mask: Any) -> Documents:
    """The tokens past the last offset as part of the last document."""
    offsets, shape = documents.offsets, documents.real.shape
    tail = (torch.arange(shape[0] * shape[1], device=offsets.device) >= offsets[-1:]).view(shape)
    if (padding := padding_mask(mask, documents.real)) is not None:
        tail = tail & padding[:, -shape[1] :]
    is_end = (offsets >= offsets[-1:]) & (offsets > offsets[:1])
    return Documents(offsets.masked_fill(is_end, shape[0] * shape[1]), documents.real | tail, documents.first)


def _could_mark_documents(inputs: dict[str, Any], length: int) -> bool:
    mask = inputs.get("attention_mask")
    has_numbers = inputs.get("seq_idx") is not None or inputs.get("position_ids") is not None
    return has_numbers or is_numbered(mask) or _is_square(mask, length)


def _restarts(real_tokens: RealTokens, inputs: dict[str, Any]) -> Tensor:
    """[B, T]: the real tokens that begin a document, but for each row's first."""
    real = real_tokens.mask
    length, signs, mask, positions = real.shape[1], [], inputs.get("attention_mask"), inputs.get("position_ids")
    if (seq_idx := inputs.get("seq_idx")) is not None:
        check_shape("seq_idx", seq_idx, "[B, T]", (1 if seq_idx.shape[0] == 1 else real.shape[0], length))
        signs = [real_tokens.changes(seq_idx)]
    elif isinstance(mask, Tensor) and mask.ndim == 4:
        if _is_square(mask, length):
            signs.append(~visible(mask).any(1).tril(-1).any(2).to(real.device))
        if positions is not None:  # they fall in a tree of drafts too, and at padding they are 0 or 1
            axes = _axes(positions, real)
            signs.append((axes == 0).all(0) & (real_tokens.at_previous(axes) > 1).any(0))
    else:
        if is_numbered(mask):
            signs.append(real_tokens.changes(mask[:, -length:]))
        if positions is not None:
            signs.append(_position_restarts(_axes(positions, real), real_tokens))
    return reduce(torch.logical_or, signs) & real_tokens.follow_another()


def is_numbered(mask: Any) -> TypeGuard[Tensor]:
    """Whether the mask is of a kind that could number the documents."""
    return is_2d(mask) and mask.dtype != torch.bool


def _axes(positions: Tensor, real: Tensor) -> Tensor:
    """[axes, B, T]. Positions [3, B, T] have an image's three axes, and [4, B, T] has the text's before them."""
    axes = positions.to(real.device).reshape(-1, *torch.atleast_2d(positions).shape[-2:])
    return (axes[:1] if axes.shape[0] == 4 else axes).expand(-1, *real.shape)


def _position_restarts(axes: Tensor, real_tokens: RealTokens) -> Tensor:
    """A position restarts if it does so on every axis. Inside an image, one of them always grows.

    - It falls. After padding it must fall to the row's lowest, since `generate` counts on from the padding's position.
    - Or it repeats the lowest, as after a document of one token, in a row that repeats no other.
    """
    real, before, has_before = real_tokens.mask, real_tokens.at_previous(axes), real_tokens.follow_another()
    is_lowest = axes == axes.where(real, axes.max()).amin(2, keepdim=True)
    falls = (axes < before) & (is_lowest | F.pad(real, (1, -1)))
    repeats_others = (((axes == before) & ~is_lowest).all(0) & has_before).any(1, keepdim=True)
    return (falls | ((axes == before) & is_lowest & ~repeats_others)).all(0)


def _restarts_after_cache(real: Tensor, padding: Tensor | None, inputs: dict[str, Any], cache: Any) -> Tensor:
    """Whether a row's first token begins a document, though real tokens are cached, as in a chunked prefill."""
    length, mask, positions = real.shape[1], inputs.get("attention_mask"), inputs.get("position_ids")
    begins = real.new_zeros(real.shape[0])
    if cache is None or cache.is_compileable or cached_length(cache) == 0:
        return begins.any()
    if positions is not None:
        begins = (_axes(positions, real)[:, :, 0] == 0).all(0)
    if padding is not None and padding.shape[1] > length:
        if is_numbered(mask):
            begins = begins | (mask[:, -length] > mask[:, :-length].amax(1)).to(real.device)
        begins = begins & padding[:, :-length].any(1)
    elif mask is not None:  # the cached tokens may all be padding
        begins = torch.zeros_like(begins)
    return (begins & real[:, 0]).any()


def _has_holes(starts: Tensor, real: Tensor) -> Tensor:
    return (real & ~starts)[:, 1:].logical_and(~real[:, :-1]).any()
