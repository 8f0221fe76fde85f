"""MLA's two forms of attention, which give the same result, and the choice between them.

The *expanded* form makes each head's keys and values from the latents c, with kv_b_proj's matrices W_k and W_v. The
*absorbed* form moves those matrices to the queries and the outputs, and attends to the latents:

    q · (W_k c) = (W_kᵀ q) · c;    Σ p W_v c = W_v Σ p c

In DeepSeek V3.2 a key then costs 3.4 times as much. But all heads share it, so a kernel can gather the selected keys
alone. The expanded form reads every earlier key and masks the others, so it is for the queries early in a row.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.dsa.absorb import Factored, absorb_op
from ...ops.dsa.common.arguments import Expanded
from ...ops.dsa.expanded.api import MAX_WIDTH, expanded_op, with_sink
from ...ops.dsa.loss.warm_up import WarmUp, warm_up_op
from ...ops.utils.invariance import is_batch_invariant
from ...ops.utils.op import needs_gradients
from ...ops.utils.private import is_exporting
from ..calls import is_few
from ..parallel.sharding import SHARD
from .attend import Attended, attend, indices_of, losses_alone, reported
from .indexers import IndexerOutput, Scored
from .losses import is_dense

LEAST_QUERIES = 128  # of a row. Fewer would leave a tile of the dense kernels partly empty
FEW_QUERIES = 64  # of a call. Up to here the host's time counts, and reading kv_b_proj takes longer than its matmul


def count_expanded(attention: Any, length: int, keys: int, topk: int | None) -> int:
    """How many of a row's first queries take the expanded form. With no `topk`, that is all or none.

    Costs are one head's multiply-adds. Query i sees at most keys − length + i + 1 keys.
    """
    nope, rope, value = attention.qk_nope_head_dim, attention.qk_rope_head_dim, attention.v_head_dim
    if is_exporting() or is_batch_invariant() or length < LEAST_QUERIES or max(nope + rope, value) > MAX_WIDTH:
        return 0
    sparse_key, dense_key = 2 * attention.kv_lora_rank + rope, nope + rope + value
    past, count = keys - length, length
    if topk is not None:
        break_even = topk * sparse_key // dense_key  # keys
        if keys > break_even * 5 // 4:  # or else the rest would not repay its own launches and copies
            count = (break_even - past) // LEAST_QUERIES * LEAST_QUERIES
    seen = past + count // 2
    saved = count * ((seen if topk is None else min(seen, topk)) * sparse_key - seen * dense_key)
    return count if count > 0 and saved > past * attention.kv_lora_rank * (nope + value) else 0


def attend_in_either_form(
    attention: Any, up: Factored, q: Tensor, keys: dict[str, Tensor], selected: IndexerOutput, kwargs: dict[str, Any]
) -> Tensor:
    """From q [B, S, H, nope + R] to [B, S, H · V]. `up` is kv_b_proj."""
    dense, shard = is_dense(kwargs), kwargs.get(SHARD)
    if shard is None:
        return reported(attention, _attend_to_earlier_keys(attention, up, q, keys, selected, dense), selected, kwargs)
    # Only the first run may be early enough for the expanded form. In a warm-up all take it, and share one expansion.
    first, attended = 0 if dense else shard.run_length, []
    for own, end in ((slice(first), shard.run_ends[0]), (slice(first, None), shard.run_ends[-1])):
        earlier = {name: x[:, : x.shape[1] - (shard.total - end)] for name, x in keys.items()}
        if (own_q := q[:, own]).shape[1]:
            attended.append(_attend_to_earlier_keys(attention, up, own_q, earlier, _of_queries(selected, own), dense))
    return reported(attention, _joined(attended), selected, kwargs)


def _attend_to_earlier_keys(
    attention: Any, up: Factored, q: Tensor, keys: dict[str, Tensor], selected: IndexerOutput, dense: bool
) -> Attended:
    """Of S queries and N keys, query i sees at most the first N − S + i + 1."""
    length, total = q.shape[1], keys["kv"].shape[1]
    count = count_expanded(attention, length, total, None if dense else indices_of(selected).shape[2])
    if count == 0:
        return absorbed(attention, up, q, keys, _visible_keys(selected, dense), selected)
    if count == length:
        return _expanded(attention, up, q, keys, selected, dense)
    up, rest = Factored(up.matrix(q.dtype)), _of_queries(selected, slice(count, None))
    early_q, late_q = q.split([count, length - count], 1)
    early_keys = {name: x[:, : total - length + count] for name, x in keys.items()}
    early = _expanded(attention, up, early_q, early_keys, _of_queries(selected, slice(count)), dense)
    return _joined([early, absorbed(attention, up, late_q, keys, _visible_keys(rest, dense), rest)])


def attend_in_ranges(attention: Any, up: Factored, q: Tensor, keys: dict[str, Tensor], ranges: Tensor) -> Tensor:
    """For MLA with no indexer. `ranges` [B, S, 2] holds each query's first key, and the end of its keys."""
    return _expanded(attention, up, q, keys, ranges, dense=True).out


def _joined(parts: list[Attended]) -> Attended:
    outs, losses = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else Attended(torch.cat(outs, 1), None if losses[0] is None else sum(losses))


def _of_queries(selected: IndexerOutput, queries: slice) -> IndexerOutput:
    if not isinstance(selected, Scored):
        return selected[:, queries]
    given = {name: x for name, x in selected.scoring._asdict().items() if name != "k" and x is not None}
    scoring = selected.scoring._replace(**{name: x[:, queries] for name, x in given.items()})
    members = None if selected.members is None else selected.members[:, queries]
    return selected._replace(indices=selected.indices[:, queries], scoring=scoring, members=members)


def _absorb(up_k: Tensor, q: Tensor) -> Tensor:
    """From [Q, H, nope + R] to [Q, H, rank + R]."""
    nope, rope = q.transpose(0, 1).split([up_k.shape[1], q.shape[2] - up_k.shape[1]], 2)
    by_head = torch.bmm(nope, up_k)
    if rope.shape[2]:  # a concatenation of strided tensors is much slower
        by_head = torch.cat([by_head, rope.contiguous()], 2)
    return by_head.transpose(0, 1)


def _by_head(attention: Any, up: Factored, dtype: torch.dtype) -> Tensor:
    """[H, nope + V, rank]."""
    return up.matrix(dtype).unflatten(0, (-1, attention.qk_nope_head_dim + attention.v_head_dim))


def absorbed(
    attention: Any,
    up: Factored,
    q: Tensor,
    keys: dict[str, Tensor],
    visible: Mapping[str, Tensor | None],
    selected: IndexerOutput | None,
) -> Attended:
    nope, queries = attention.qk_nope_head_dim, {"q": q, **visible}
    is_decoding = is_few(q.shape[0] * q.shape[1], FEW_QUERIES) and not torch.is_grad_enabled()
    if is_decoding and up.fits_kernel and not (is_batch_invariant() or is_exporting()):
        return attend(
            attention,
            queries,
            keys,
            selected,
            lambda q: absorb_op(q, up, nope, True),
            lambda out: absorb_op(out, up, nope, False).flatten(1),
        )
    up_k, up_v = _by_head(attention, up, q.dtype).split([nope, attention.v_head_dim], 1)

    def expand(out: Tensor) -> Tensor:
        return torch.bmm(out.transpose(0, 1), up_v.mT).transpose(0, 1).flatten(1)

    return attend(attention, queries, keys, selected, partial(_absorb, up_k), expand)


def _visible_keys(selected: IndexerOutput, dense: bool) -> dict[str, Tensor | None]:
    indices = indices_of(selected)
    starts, ends = indices.unbind(2) if dense else (None, None)
    return {"indices": None if dense else indices, "starts": starts, "ends": ends}


def _expand(latents: Tensor, up: Tensor) -> Tensor:
    """From [B, N, rank] to [B, N, H, nope + V].

    The kernels multiply a masked value by zero, which would spread a NaN to other documents. They do discard a masked
    key's logit. So a latent that is not finite gets values of zero and keys of NaN.
    """
    is_broken = ~latents.isfinite().all(2, keepdim=True)
    kv = torch.nn.functional.linear(latents.masked_fill(is_broken, 0), up.flatten(0, 1)).unflatten(2, up.shape[:2])
    kv.detach()[..., 0].masked_fill_(is_broken, torch.nan)
    return kv


def _expanded(
    attention: Any, factored: Factored, q: Tensor, keys: dict[str, Tensor], selected: IndexerOutput, dense: bool
) -> Attended:
    up = _by_head(attention, factored, q.dtype)
    kv = _expand(keys["kv"], up)
    k_rope, sink = keys["k_rope"].to(kv.dtype) if "k_rope" in keys else None, getattr(attention, "sinks", None)
    x = Expanded(q.to(kv.dtype), kv, k_rope, sink, **_visible_keys(selected, dense), scale=float(attention.scaling))
    out, keys_lse = expanded_op(x)
    if not isinstance(selected, Scored):
        return Attended(out.flatten(2), None)

    keys_lse = keys_lse[..., : q.shape[1]]
    lse = with_sink(keys_lse, None if sink is None else sink.detach())
    if not dense:
        up_k, queries = up.detach()[:, : attention.qk_nope_head_dim], {"q": q.detach(), "lse": lse.mT}
        return Attended(out.flatten(2), losses_alone(attention, queries, keys, selected, partial(_absorb, up_k)))
    # The target is normalised, so it may be relative to the head whose keys have the most weight beside the sink.
    shifts = lse if sink is None else lse + (keys_lse - lse).amax(1, keepdim=True)
    scoring = selected.scoring
    warm_up = WarmUp(
        index_q=scoring.q,
        index_k=scoring.k,
        weights=scoring.weights,
        starts=scoring.starts,
        ends=scoring.ends,
        q=x.q.detach(),
        kv=kv.detach(),
        k_rope=None if k_rope is None else k_rope.detach(),
        shifts=shifts,
        scale=x.scale,
        group=selected.group,
        with_gradients=needs_gradients(scoring.q, scoring.k, scoring.weights),
    )
    return Attended(out.flatten(2), warm_up_op(warm_up)[0])
