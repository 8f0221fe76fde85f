"""The ops in fp64, written from their equations and sharing no code with the package."""

import itertools

import torch
import torch.nn.functional as F


def spans(x, cu_seqlens):
    """(batch row, first token, end) of each sequence."""
    if cu_seqlens is None:
        return [(row, 0, x.shape[1]) for row in range(x.shape[0])]
    return [(0, start, end) for start, end in itertools.pairwise(cu_seqlens.tolist())]


def kda(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    lower_bound=None,
    state_v_first=False,
    cu_seqlens=None,
    A_log=None,
    dt_bias=None,
):
    v, g, beta = (x.double() for x in (v, g, beta))
    heads, key_size = v.shape[2], q.shape[3]
    q, k = (per_value_head(x, v, use_qk_l2norm_in_kernel) for x in (q, k))
    q = q * (key_size**-0.5 if scale is None else scale)
    if use_gate_in_kernel:
        g = g if dt_bias is None else g + dt_bias.double().view(heads, key_size)
        rate = 1 if A_log is None else A_log.double().view(heads, 1).exp()
        g = rate * F.logsigmoid(-g) if lower_bound is None else lower_bound * (rate * g).sigmoid()
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (1 + allow_neg_eigval)

    def update(state, k_t, v_t, decay, beta_t):
        state = decay * state
        return torch.baddbmm(state, beta_t * k_t, v_t.mT - k_t.mT @ state)

    tokens = (q, k, v, g.exp(), beta[..., None])
    return recurrence(update, tokens, initial_state, output_final_state, state_v_first, cu_seqlens)


def comba(
    q,
    k,
    v,
    p,
    g,
    beta=None,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    state_v_first=False,
    cu_seqlens=None,
):
    """As one matrix on the state: S ← (exp(g) I − beta k pᵀ) S + beta k vᵀ."""
    beta = torch.ones_like(g) if beta is None else beta
    q, k, p = (per_value_head(x, v, use_qk_l2norm_in_kernel) for x in (q, k, k if p is None else p))

    def update(state, k_t, v_t, p_t, decay, beta_t):
        return decay * state - beta_t * k_t @ (p_t.mT @ state) + beta_t * k_t @ v_t.mT

    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    tokens = (q, k, v.double(), p, g.double().exp()[..., None], beta.double()[..., None])
    return recurrence(update, tokens, initial_state, output_final_state, state_v_first, cu_seqlens)


def gated_delta_rule(
    q,
    k,
    v,
    g=None,
    beta=None,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    cu_seqlens=None,
    A_log=None,
    dt_bias=None,
):
    """As the Gated DeltaNet paper has it: S ← alpha (I − beta k kᵀ) S + beta k vᵀ, with alpha = exp(g)."""
    v = v.double()
    g = torch.zeros_like(v[..., 0]) if g is None else g.double()
    beta = torch.ones_like(g) if beta is None else beta.double()
    q, k = (per_value_head(x, v, use_qk_l2norm_in_kernel) for x in (q, k))
    if use_gate_in_kernel:
        g = F.logsigmoid(-g if dt_bias is None else -g - dt_bias.double().flatten())
        g = g if A_log is None else g * A_log.double().flatten().exp()
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)

    def update(state, k_t, v_t, alpha, beta_t):
        return alpha * state - (alpha * beta_t * k_t) @ (k_t.mT @ state) + beta_t * k_t @ v_t.mT

    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    tokens = (q, k, v, g.exp()[..., None], beta[..., None])
    return recurrence(update, tokens, initial_state, output_final_state, state_v_first, cu_seqlens)


def per_value_head(x, v, normalize):
    x = x.double()
    if normalize:
        x = x / (1e-6 + (x * x).sum(3, keepdim=True)).sqrt()
    return x[:, :, torch.arange(v.shape[2]) // (v.shape[2] // x.shape[2])]


def recurrence(update, tokens, initial_state, output_final_state, state_v_first, cu_seqlens):
    """`tokens` is q, k, v and more. `update` gets a token's columns of all but q."""
    q, _, v, *_ = tokens
    heads, key_size, value_size = v.shape[2], q.shape[3], v.shape[3]
    o, finals = torch.zeros_like(v), [v.new_zeros(0, heads, key_size, value_size)]
    for n, (row, start, end) in enumerate(spans(q, cu_seqlens)):
        state = v.new_zeros(heads, key_size, value_size)
        if initial_state is not None:
            state = initial_state[n].double().mT if state_v_first else initial_state[n].double()
        outputs = [v.new_zeros(heads, 0, value_size)]
        for q_t, *others in zip(*(x[row, start:end, :, :, None].unbind() for x in tokens), strict=True):
            state = update(state, *others)
            outputs.append(q_t.mT @ state)
        o[row, start:end] = torch.cat(outputs, 1).transpose(0, 1)
        finals.append(state[None])
    final = torch.cat(finals)
    return o, (final.mT if state_v_first else final) if output_final_state else None


def conv(
    x, weight, bias=None, residual=None, initial_state=None, output_final_state=False, activation=None, cu_seqlens=None
):
    x, weight = x.double(), weight.double()
    channels, width = weight.shape
    y, finals = torch.zeros_like(x), [x.new_zeros(0, channels, width)]
    for n, (row, start, end) in enumerate(spans(x, cu_seqlens)):
        before = x.new_zeros(channels, width) if initial_state is None else initial_state[n].double()
        padded = torch.cat([before, x[row, start:end].T], 1)
        out = (padded.unfold(1, width, 1) * weight[:, None]).sum(2).T[1:]
        out = out if bias is None else out + bias.double()
        out = out if activation is None else out * out.sigmoid()
        y[row, start:end] = out if residual is None else out + residual[row, start:end].double()
        finals.append(padded[None, :, -width:])
    return y, torch.cat(finals) if output_final_state else None


def rms_norm_gated(
    x, g, weight, bias, activation="swish", residual=None, prenorm=False, residual_in_fp32=False, eps=1e-6
):
    total, g = x.double() + (0 if residual is None else residual.double()), g.double()
    y = total / ((total * total).sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()
    y = y * (1 if weight is None else weight.double()) + (0 if bias is None else bias.double())
    # Above 0 the sigmoid is taken from its mirror image, whose gradient does not round to zero.
    y = y * torch.where(g > 0, 1 - (-g).sigmoid(), g.sigmoid()) * (1 if activation == "sigmoid" else g)
    return (y, total) if prenorm else y


def hc_logits(x, fn, scale, base, norm_eps):
    """The logits of pre, and of post and comb where fn has rows for them. Each group has its own scale."""
    n, flat = x.shape[-2], x.double().flatten(-2)
    projected = flat @ fn.double().T / (flat.square().mean(-1, keepdim=True) + norm_eps).sqrt()
    sizes = [n, n, n * n][: len(scale)]
    groups = zip(projected.split(sizes, -1), scale.double(), base.double().split(sizes), strict=True)
    return [factor * group + bias for group, factor, bias in groups]


def hc_collapse(x, logits, eps):
    return torch.einsum("...i,...id->...d", logits.sigmoid() + eps, x.double())


def hc_pre(x, fn, scale, base, norm_eps=1e-6, eps=1e-6, sinkhorn_iters=20, post_scale=2.0, post_eps=0.0):
    logits, comb = hc_logits(x, fn, scale, base, norm_eps), None
    if len(logits) == 3:
        comb = logits[2].unflatten(-1, (x.shape[-2], x.shape[-2])).softmax(-1) + eps
        for axis in ([-1, -2] * sinkhorn_iters)[1:]:  # the softmax stands for the first division by the rows' sums
            comb = comb / (comb.sum(axis, keepdim=True) + eps)
    return post_scale * logits[1].sigmoid() + post_eps, comb, hc_collapse(x, logits[0], eps)


def hc_post(y, x, post, comb):
    mixed = x.double() if comb is None else torch.einsum("...ij,...id->...jd", comb.double(), x.double())
    return mixed + post.double()[..., None] * y.double()[..., None, :]


def hc_post_pre(y, x, post, comb, fn, scale, base, stored_as=torch.float64, **options):
    """The second half reads the streams as they are stored. The gradient passes straight through that rounding."""
    streams = hc_post(y, x, post, comb)
    stored = streams + (streams.to(stored_as) - streams).detach()
    return streams, *hc_pre(stored, fn, scale, base, **options)


def hc_head(x, fn, scale, base, norm_eps=1e-6, eps=1e-6):
    [logits] = hc_logits(x, fn, scale, base, norm_eps)
    return hc_collapse(x, logits, eps)


def in_range(count, length, starts, ends, device):
    """[Q, N]: whether starts[i] <= j < ends[i]. A bound that is None holds nothing back."""
    positions = torch.arange(length, device=device).expand(count, length)
    return (positions >= (0 if starts is None else starts[:, None])) & (
        positions < (length if ends is None else ends[:, None])
    )


def or_spare(indices, length):
    """Indices outside [0, length) become `length`, where the caller keeps a spare column."""
    return indices.long().where((indices >= 0) & (indices < length), length)


def cache_rows(count, keys, block_table):
    """[Q, N]: the row of the flattened cache that holds each query's key j, or the spare row."""
    if block_table is None:
        return torch.arange(len(keys), device=keys.device).expand(count, -1)
    blocks, page, _ = keys.shape
    rows = or_spare(block_table, blocks)[:, :, None] * page + torch.arange(page, device=keys.device)
    return rows.flatten(1).clamp_max(blocks * page)


def softmax_or_zeros(logits):
    empty = logits.isneginf().all(-1, keepdim=True)
    return logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def index_scores(q, k, weights):
    return torch.einsum("ih,ihj->ij", weights.double(), (q.double() @ k.double().flatten(0, -2).T).relu())


def indexer_logits(q, k, weights, starts, ends, k_scale=None, block_table=None):
    scores = index_scores(q, k, weights) * (1 if k_scale is None else k_scale.double().flatten())
    logits = F.pad(scores, (0, 1), value=-torch.inf).gather(1, cache_rows(len(q), k, block_table))
    return logits.where(in_range(*logits.shape, starts, ends, q.device), -torch.inf)


def topk_indices(logits, topk, starts=None, ends=None):
    length = logits.shape[1]
    allowed = in_range(*logits.shape, starts, ends, logits.device) & ~logits.isnan()
    scores = F.pad(logits.double().where(allowed, -torch.inf) + 0.0, (0, topk), value=-torch.inf)  # -0.0 + 0.0 is 0.0
    best, indices = (x[:, :topk] for x in scores.sort(descending=True, stable=True))
    ascending = indices.where(best > -torch.inf, length).sort().values
    return ascending.where(ascending < length, -1).int()


def attention_scores(q, kv, k_rope, scale):
    """The whole keys, one to a row, and every head's logit for each."""
    keys = torch.cat([x.double() for x in (kv, k_rope) if x is not None], -1).flatten(0, -2)
    return keys, q.double() @ keys.T * (q.shape[2] ** -0.5 if scale is None else scale)


def sparse_attention(
    q,
    kv,
    indices,
    scale=None,
    value_dim=None,
    sink=None,
    return_lse=False,
    k_rope=None,
    starts=None,
    ends=None,
    block_table=None,
):
    """Dense attention, in which a key that is named n times has its exponential multiplied by n."""
    keys, scores = attention_scores(q, kv, k_rope, scale)
    rows = cache_rows(len(q), kv, block_table)
    count, length = rows.shape
    named = keys.new_zeros(count, length + 1)
    if indices is not None:
        named.scatter_add_(1, or_spare(indices, length), keys.new_ones(indices.shape))
    if starts is not None:
        named[:, :length] += in_range(count, length, starts, ends, q.device)
    times = keys.new_zeros(count, len(keys) + 1).scatter_add_(1, rows, named[:, :length])[:, :-1]
    sink = keys.new_full(q.shape[1:2], -torch.inf) if sink is None else sink.double()
    logits = torch.cat([scores + times.log()[:, None], sink[:, None].expand(count, -1, 1)], 2)
    out = softmax_or_zeros(logits)[..., :-1] @ keys[:, :value_dim]
    return (out, logits.detach().logsumexp(2)) if return_lse else out


def indexer_kl_loss(
    index_q,
    index_k,
    weights,
    indices,
    q,
    kv,
    scale=None,
    lse=None,
    k_rope=None,
    kv_indices=None,
    starts=None,
    ends=None,
):
    if indices is None:
        keys = torch.arange(len(index_k), device=q.device)
        indices = keys.where((starts[:, None] <= keys) & (keys < ends[:, None]), -1)
    picks = or_spare(indices, len(index_k))
    picked = picks < len(index_k)
    with torch.no_grad():
        groups = or_spare(indices[:, :, None] if kv_indices is None else kv_indices, len(kv))
        rows = groups.where(picked[:, :, None], len(kv)).flatten(1)[:, None].expand(-1, q.shape[1], -1)
        scores = F.pad(attention_scores(q, kv, k_rope, scale)[1], (0, 1), value=-torch.inf).gather(2, rows)
        if lse is None:
            probabilities = softmax_or_zeros(scores)
        else:
            probabilities = (scores - lse.double()[:, :, None]).exp().where(rows < len(kv), 0)
        mass = probabilities.sum(1).view(groups.shape).sum(2)
        target = mass / mass.sum(1, keepdim=True).clamp_min(1e-300)
    logits = F.pad(index_scores(index_q, index_k, weights), (0, 1), value=-1e300).gather(1, picks)
    return (target.xlogy(target) - target * logits.log_softmax(1)).sum(1)
