"""Cases and fp64 oracles for the ops that only the DSA layers call: expanded attention, its warm-up loss, and RoPE."""

import torch

from helpers import oracle
from helpers.cases import sampler
from helpers.support import DEVICE, gattn

dsa = gattn.ops.dsa
# nope, rope and value widths
WIDTHS = {
    "deepseek_v32": (128, 64, 128),
    "glm_moe_dsa": (192, 64, 256),
    "glm5_next": (256, 0, 256),
    "axk2": (64, 32, 64),
    "mistral_large4": (64, 64, 128),
    "odd": (20, 6, 9),
}


def draws(seed, dtype):
    randn = sampler(seed)
    return lambda *shape, dtype=dtype: randn(*shape).to(dtype)


def causal_ranges(B, S, N):
    """The queries are the last tokens. Row n holds n + 1 documents, and every eleventh query is padding."""
    positions = torch.arange(N - S, N, device=DEVICE).expand(B, -1)
    size = -(-N // torch.arange(1, B + 1, device=DEVICE)[:, None])
    return positions // size * size, (positions + 1) * (positions % 11 != 7)


def expanded_case(B=2, S=40, N=45, H=2, widths=(16, 8, 16), topk=12, sink=False, dtype=torch.bfloat16, seed=0):
    """With no topk, each query sees its whole range."""
    randn, (nope, rope, value), (starts, ends) = draws(seed, dtype), widths, causal_ranges(B, S, N)
    case = {"q": randn(B, S, H, nope + rope), "kv": randn(B, N, H, nope + value), "scale": (nope + rope) ** -0.5}
    case |= {"k_rope": randn(B, N, rope) if rope else None, "sink": 2 + randn(H, dtype=torch.float32) if sink else None}
    if topk is None:
        return case | {"indices": None, "starts": starts, "ends": ends}
    indices = oracle.topk_indices(randn(B * S, N, dtype=torch.float32), topk, starts.flatten(), ends.flatten())
    return case | {"indices": indices.int().view(B, S, topk), "starts": None, "ends": None}


def expanded_attention(**case):
    return {"out": dsa.expanded.api.expanded_op(dsa.common.arguments.Expanded(**case))[0]}


def exact_logits(q, kv, k_rope, scale):
    shared = kv[..., :0] if k_rope is None else k_rope[:, :, None].expand(-1, -1, q.shape[2], -1)
    nope = q.shape[3] - shared.shape[3]
    return torch.einsum("bihd,bjhd->bhij", q, torch.cat([kv[..., :nope], shared], 3)) * scale, kv[..., nope:]


def in_ranges(starts, ends, N):
    keys = torch.arange(N, device=starts.device)
    return (keys >= starts[..., None]) & (keys < ends[..., None])


def exact_attention(q, kv, k_rope, sink, indices, starts, ends, scale):
    (logits, values), N = exact_logits(q, kv, k_rope, scale), kv.shape[1]
    if indices is None:
        seen = in_ranges(starts, ends, N)
    else:
        seen = torch.zeros(*q.shape[:2], N + 1, dtype=torch.bool, device=q.device)
        seen = seen.scatter(2, oracle.or_spare(indices, N), True)[..., :N]
    terms = logits.exp() * seen[:, None]
    total = terms.sum(3, keepdim=True) + (0 if sink is None else sink.exp()[:, None, None])
    return {"out": torch.einsum("bhij,bjhd->bihd", terms / total.clamp_min(1e-100), values)}


def warm_up_case(B=2, S=40, N=45, index_heads=3, index_width=16, group=1, dtype=torch.bfloat16, seed=0, **options):
    attention, randn = expanded_case(B, S, N, topk=None, dtype=dtype, seed=seed, **options), draws(seed + 1, dtype)
    weights = randn(B, S, index_heads, dtype=torch.float32) * (index_heads * index_width) ** -0.5
    case = {"index_q": randn(B, S, index_heads, index_width), "index_k": randn(B, N // group, index_width)}
    case |= {"weights": weights, "starts": attention["starts"] // group, "ends": attention["ends"] // group}
    case |= {"shifts": randn(B, attention["q"].shape[2], S, dtype=torch.float32), "group": group}
    return case | {name: attention[name] for name in ("q", "kv", "k_rope", "scale")}


def warm_up_loss(**case):
    inputs = dsa.loss.warm_up.WarmUp(**case, with_gradients=case["index_q"].requires_grad)
    return {"loss": dsa.loss.warm_up.warm_up_op(inputs)[0]}


def exact_warm_up_loss(index_q, index_k, weights, starts, ends, q, kv, k_rope, shifts, scale, group):
    keys = index_k.shape[1]
    seen = in_ranges(starts, ends, keys)
    mass = (exact_logits(q, kv, k_rope, scale)[0] - shifts[..., None]).exp().sum(1).detach()
    mass = mass[..., : keys * group].unflatten(2, (keys, group)).sum(3) * seen
    target = mass / mass.sum(2, keepdim=True).clamp_min(1e-100)
    logits = torch.einsum("bihj,bih->bij", torch.einsum("bihd,bjd->bihj", index_q, index_k).relu(), weights)
    return {"loss": (target.xlogy(target) - target * logits.masked_fill(~seen, -1e9).log_softmax(2)).sum()}


def rope_case(B=2, S=5, H=3, D=24, R=8, first=16, dtype=torch.bfloat16, seed=0, **options):
    """The angles are shared by the rows, strided, and scaled as by YaRN."""
    randn = draws(seed, dtype)
    angles = 3 * randn(1, S, R, dtype=torch.float32)
    case = {"x": randn(B, S, H, D), "cos": (1.2 * angles.cos())[..., ::2], "sin": (1.2 * angles.sin())[..., ::2]}
    return (
        case
        | {"first": first, "from_interleaved": True, "to_interleaved": True, "inverse": False, "eps": None}
        | options
    )


def rope(x, cos, sin, **options):
    return {"out": dsa.rope.rotate(x, dsa.rope.Rotation(cos.detach(), sin.detach(), **options))}


def exact_rope(x, cos, sin, first, from_interleaved, to_interleaved, inverse, eps):
    def columns(interleaved):
        pair = torch.arange(cos.shape[2], device=x.device)
        return (first + 2 * pair, first + 2 * pair + 1) if interleaved else (first + pair, first + len(pair) + pair)

    x = x if eps is None else x / (x.square().mean(3, keepdim=True) + eps).sqrt()
    factors = torch.complex(cos, -sin if inverse else sin).detach()[:, :, None]
    rotated = torch.complex(*(x[..., each] for each in columns(from_interleaved))) * factors
    out, (real, imaginary) = x.clone(), columns(to_interleaved)
    out[..., real], out[..., imaginary] = rotated.real, rotated.imag
    return {"out": out}
