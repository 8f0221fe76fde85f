"""The reference: DSA in plain PyTorch, in fp32 or wider. CPU tensors run it."""

import torch
from torch import Tensor

INF = float("inf")


def wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def in_range(starts: Tensor | None, ends: Tensor | None, length: int, device: torch.device) -> Tensor:
    """Whether each position is in each query's range, [Q or 1, N]."""
    positions = torch.arange(length, device=device)[None]
    return (positions >= (0 if starts is None else starts[:, None])) & (
        positions < (length if ends is None else ends[:, None])
    )


def gather(keys: Tensor, positions: Tensor, block_table: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The rows at positions [Q, count], with zeros for the missing ones, and which were found."""
    rows, found = positions.long(), positions >= 0
    if block_table is not None:
        page = keys.shape[1]
        blocks, found = gather_each(block_table.long(), rows // page)
        found &= (blocks >= 0) & (blocks < keys.shape[0])
        rows, keys = blocks * page + rows % page, keys.flatten(0, 1)
    found = found & (rows < keys.shape[0])
    with_zero_row = torch.cat([keys, keys.new_zeros(1, *keys.shape[1:])])
    return with_zero_row[rows.where(found, keys.shape[0])], found


def gather_each(table: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    found = (columns >= 0) & (columns < table.shape[1])
    return torch.nn.functional.pad(table, (0, 1)).gather(1, columns.where(found, table.shape[1])), found


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.float().abs().amax(-1) / 448).clamp_min(2.0**-126)
    return (x.float() / scale[..., None]).to(torch.float8_e4m3fn).contiguous(), scale.contiguous()


def quantize_groups(x: Tensor, group: int, powers_of_two: bool) -> tuple[Tensor, Tensor]:
    """x [T, D] in e4m3, and each group's scale: in fp32, or rounded up to an e8m0 exponent and then a spare byte."""
    x = x.float().unflatten(1, (-1, group))
    values, scales = quantize_fp8(x)
    if powers_of_two:
        mantissas, exponents = scales.frexp()
        exponents = exponents - (mantissas == 0.5).int()
        values = (x / exponents.float().exp2().where(scales.isfinite(), scales)[..., None]).to(values.dtype)
        scales = torch.nn.functional.pad((exponents + 127).where(scales.isfinite(), 255), (0, 1)).to(torch.uint8)
    return values.flatten(1), scales


def indexer_logits(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    k_scale: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    length = k.shape[0] if block_table is None else block_table.shape[1] * k.shape[1]
    q, k, seen = wide(q), wide(k), in_range(starts, ends, length, q.device)
    if block_table is not None:
        positions = torch.arange(length, device=q.device).expand(q.shape[0], -1)
        k, found = gather(k, positions, block_table)
        k_scale = None if k_scale is None else gather(k_scale, positions, block_table)[0]
        seen = seen & found
    logits = (weights[:, None].to(q.dtype) @ (q @ k.to(q.dtype).mT).relu())[:, 0]
    return (logits if k_scale is None else logits * k_scale).masked_fill(~seen, -INF)


def topk_indices(logits: Tensor, topk: int, starts: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
    length = logits.shape[1]
    logits = logits.where(in_range(starts, ends, length, logits.device) & ~logits.isnan(), -INF)
    values, indices = logits.sort(descending=True, stable=True)
    indices = indices[:, :topk].where(values[:, :topk] > -INF, length).sort().values
    indices = indices.where(indices < length, -1).int()
    return torch.nn.functional.pad(indices, (0, topk - indices.shape[1]), value=-1).contiguous()


def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities and their log normaliser. A row of −inf has no mass, and finite gradients."""
    empty = (logits == -INF).all(-1, keepdim=True)
    lse = logits.masked_fill(empty, 0).logsumexp(-1, keepdim=True).masked_fill(empty, 0)
    return (logits - lse).exp(), lse.masked_fill(empty, -INF)[..., 0]


def beside_sink(logits: Tensor, sink: Tensor) -> Tensor:
    finite_sink = sink.to(logits.dtype).clamp(max=torch.finfo(logits.dtype).max)  # or its gradient would be NaN
    return torch.cat([logits, finite_sink.expand(*logits.shape[:-1], 1)], -1)


def attention_logits(
    q: Tensor, kv: Tensor, k_rope: Tensor | None, positions: Tensor, block_table: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The logits [Q, H, count] of positions [Q, count], and the gathered keys [Q, count, D]."""
    q = wide(q)
    kv = kv.to(q.dtype) if k_rope is None else torch.cat([kv.to(q.dtype), k_rope.to(q.dtype)], -1)
    keys, found = gather(kv, positions, block_table)
    logits = q @ keys.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return logits.masked_fill(~found[:, None], -INF), keys


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None,
    *,
    scale: float | None = None,
    value_dim: int | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
    k_rope: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    positions = [] if indices is None else [indices.long()]
    if starts is not None and ends is not None:
        length = kv.shape[0] if block_table is None else block_table.shape[1] * kv.shape[1]
        starts, ends = starts.long().clamp(0, length), ends.long().clamp(0, length)
        dense = starts[:, None] + torch.arange(max([0, *(ends - starts).tolist()]), device=q.device)
        positions.append(dense.where(dense < ends[:, None], -1))
    logits, keys = attention_logits(q, kv, k_rope, torch.cat(positions, 1), block_table, scale)
    probabilities, lse = softmax(logits if sink is None else beside_sink(logits, sink[:, None]))
    lse = lse if sink is None else lse.masked_fill(sink == INF, INF)
    out = (probabilities[..., : keys.shape[1]] @ keys[..., :value_dim]).to(q.dtype)
    return (out, lse.detach().contiguous()) if return_lse else out


def expanded_logits(q: Tensor, kv: Tensor, k_rope: Tensor | None, scale: float) -> Tensor:
    """[B, H, S, N], with no mask."""
    q, nope = wide(q).transpose(1, 2), q.shape[3] - (0 if k_rope is None else k_rope.shape[2])
    logits = q[..., :nope] @ wide(kv[..., :nope]).permute(0, 2, 3, 1)
    return (logits if k_rope is None else logits + q[..., nope:] @ wide(k_rope).mT[:, None]) * scale


def expanded_attention(
    q: Tensor,
    kv: Tensor,
    k_rope: Tensor | None,
    sink: Tensor | None,
    indices: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp [B, H, S] of the keys' logits alone."""
    length, nope = kv.shape[1], q.shape[3] - (0 if k_rope is None else k_rope.shape[2])
    if indices is None:
        assert starts is not None and ends is not None
        seen = in_range(starts.flatten(), ends.flatten(), length, q.device).view(*q.shape[:2], length)
    else:
        positions = indices.long().where((indices >= 0) & (indices < length), length)
        seen = q.new_zeros(*q.shape[:2], length + 1, dtype=torch.bool).scatter(2, positions, True)[..., :length]
    logits = expanded_logits(q, kv, k_rope, scale).masked_fill(~seen[:, None], -INF)
    probabilities, lse = softmax(logits)
    if sink is not None:
        probabilities = softmax(beside_sink(logits, sink[:, None, None]))[0][..., :length]
    return (probabilities @ wide(kv[..., nope:]).transpose(1, 2)).transpose(1, 2).to(q.dtype), lse.detach()


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    first: int,
    from_interleaved: bool,
    to_interleaved: bool,
    inverse: bool,
    eps: float | None,
) -> Tensor:
    y = wide(x) if eps is None else wide(x) * (wide(x).square().mean(3, keepdim=True) + eps).rsqrt()
    before, rotary, after = y.tensor_split([first, first + 2 * cos.shape[2]], 3)
    a, b = rotary.unflatten(3, (-1, 2)).unbind(4) if from_interleaved else rotary.chunk(2, 3)
    cos, sin = cos[:, :, None], (-sin if inverse else sin)[:, :, None]
    rotary = torch.stack([a * cos - b * sin, b * cos + a * sin], 4 if to_interleaved else 3).flatten(3)
    return torch.cat([before, rotary, after], 3).to(x.dtype).contiguous()


def selected_logits(index_q: Tensor, index_k: Tensor, weights: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The indexer's logits [Q, topk], and which indices name a key."""
    keys, found = gather(wide(index_k), indices)
    used = found.any(1)[:, None, None]  # a padding query may hold anything
    index_q, weights = wide(index_q).where(used, 0), weights[:, None].where(used, 0)
    return (weights.to(index_q.dtype) @ (index_q @ keys.to(index_q.dtype).mT).relu())[:, 0], found


def divergence_from(mass: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and the logits' gradient, for a target in proportion to `mass`. A missing key has a logit of −inf."""
    predicted, normaliser = softmax(logits)
    target = (mass / mass.sum(1, keepdim=True)).where(mass != 0, 0)
    loss = (target.xlogy(target) - target * (logits - normaliser[:, None]).where(target != 0, 0)).sum(1)
    return loss, predicted * target.sum(1, keepdim=True) - target


def divergence(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    indices: Tensor,
    q: Tensor,
    kv: Tensor,
    *,
    scale: float | None = None,
    lse: Tensor | None = None,
    k_rope: Tensor | None = None,
    kv_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient for the indexer's logits [Q, topk]."""
    logits, found = selected_logits(index_q, index_k, weights, indices)
    with torch.no_grad():
        groups = (indices[..., None] if kv_indices is None else kv_indices).where(found[..., None], -1)
        scores = attention_logits(q, kv, k_rope, groups.flatten(1), None, scale)[0]
        exponents = (scores - (softmax(scores)[1] if lse is None else lse)[..., None]).where(scores != -INF, -INF)
        # Normalised over all heads and keys, since a sink may leave each of their probabilities too small for fp32.
        mass = softmax(exponents.flatten(1))[0].view(scores.shape).sum(1).view(groups.shape).sum(2)
    return divergence_from(mass, logits.masked_fill(~found, -INF))
