"""The calls that `self_check` makes: few tokens, but the released models' widths, so that their kernels are chosen."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..ops import comba, cp, dsa, gated_delta_rule, hc, kda
from ..ops.common.layer_step import FIELDS, ONE_FIELD_EACH, HeadWeights, LayerSpec, layer_step
from ..ops.dsa.absorb import Factored, absorb_op
from ..ops.dsa.common.arguments import Expanded
from ..ops.dsa.compress import Step, compress_step_op
from ..ops.dsa.expanded.api import expanded_op
from ..ops.dsa.loss.warm_up import WarmUp, warm_up_op
from ..ops.dsa.rope import Rotation, rotate
from ..ops.experts.step import ExpertsStep, experts_step_op

Arguments = dict[str, Any]


class Case(NamedTuple):
    op: Callable[..., Any]
    label: str
    arguments: Arguments  # on the CPU
    differentiated: tuple[str, ...] = ()
    reference: Callable[..., Any] | None = None  # by default the op's own


class Inputs:
    """Seeded random tensors, and what the device can take."""

    def __init__(self, dtype: torch.dtype, has_fp8: bool, interpreted: bool) -> None:
        self.dtype, self.has_fp8, self.interpreted = dtype, has_fp8, interpreted
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=self.generator, dtype=torch.float32)).to(dtype or self.dtype)

    def normal_fp32(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.normal(*shape, dtype=torch.float32, scale=scale)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, dtype=torch.int32)


def kda_arguments(
    draw: Inputs, keys: str, batch: int, length: int, size: int = 128, dtype: torch.dtype | None = None
) -> Arguments:
    """One head. `keys` is which of q and k to make. Some gates forget at once, and some over hundreds of tokens."""
    arguments: Arguments = {name: draw.normal(batch, length, 1, size, dtype=dtype) for name in f"{keys}v"}
    g = -torch.logspace(-3, 1, size, dtype=torch.float32) * draw.normal_fp32(batch, length, 1, size).sigmoid()
    beta = draw.normal(batch, length, 1, dtype=dtype).sigmoid()
    return arguments | {"g": g, "beta": beta, "use_qk_l2norm_in_kernel": True}


def scalar_gate_arguments(
    draw: Inputs, keys: str, batch: int, length: int, group: int = 1, size: int = 128, dtype: torch.dtype | None = None
) -> Arguments:
    """One key head and its group of value heads. `keys` is which of q, k and p to make."""
    arguments: Arguments = {name: draw.normal(batch, length, 1, size, dtype=dtype) for name in keys}
    arguments["v"] = draw.normal(batch, length, group, size, dtype=dtype)
    g = -0.1 * draw.normal_fp32(batch, length, group).sigmoid()
    if "p" in keys:
        arguments["p"] = arguments["k"] + arguments["p"] / 2
    beta = draw.normal(batch, length, group, dtype=dtype).sigmoid()
    return arguments | {"g": g, "beta": beta, "use_qk_l2norm_in_kernel": True}


def states(draw: Inputs, count: int, heads: int = 1) -> Arguments:
    return {"initial_state": draw.normal_fp32(count, heads, 128, 128, scale=0.1), "output_final_state": True}


def documents(*bounds: int) -> Arguments:
    return {"cu_seqlens": torch.tensor(bounds, dtype=torch.int32)}


def kda_cases(draw: Inputs) -> Iterator[Case]:
    tokens = ("q", "k", "v", "g", "beta")
    length = 140 if draw.interpreted else 3300  # long enough to run as several segments
    packed = kda_arguments(draw, "qk", 1, length) | states(draw, 3) | documents(0, 70, 70, length - 5)
    yield Case(kda.chunk_kda, "packed", packed, (*tokens, "initial_state"))
    served = {"ssm_state_indices": torch.tensor([-1, 0, 2]), "state_positions": torch.tensor([134, 70, 134, -1])}
    yield Case(kda.chunk_kda, "pool, state positions", packed | served)
    yield Case(kda.chunk_kda, "fp16, heads of 64", kda_arguments(draw, "qk", 2, 100, 64, torch.float16), tokens)
    if not draw.interpreted:
        long = kda_arguments(draw, "qk", 1, length, 64, torch.float16)
        yield Case(kda.chunk_kda, "fp16, segments", long, tokens)
    gate = {"g": draw.normal(1, 100, 1, 128), "A_log": draw.normal_fp32(1), "dt_bias": draw.normal_fp32(128) - 3}
    fused = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    yield Case(kda.chunk_kda, "fused gate", kda_arguments(draw, "qk", 1, 100) | gate | fused, (*tokens, "dt_bias"))
    short = kda_arguments(draw, "qk", 1, 140) | documents(*range(0, 140, 2))
    yield Case(kda.chunk_kda, "many short documents", short)
    yield Case(kda.fused_recurrent_kda, "", kda_arguments(draw, "qk", 3, 2) | states(draw, 3))
    yield Case(kda.kda_summary, "", kda_arguments(draw, "k", 1, 100))
    yield Case(kda.kda_summary, "fp16, heads of 64", kda_arguments(draw, "k", 1, 100, 64, torch.float16))

    taps = {"weight": draw.normal(512, 4), "bias": draw.normal(512), "activation": "silu"}
    sequence = {"x": draw.normal(1, 150, 512)} | documents(0, 2, 150)
    yield Case(kda.causal_conv1d, "packed", sequence | taps, ("x", "weight", "bias"))
    yield Case(kda.causal_conv1d_update, "", {"x": draw.normal(3, 512), "cache": draw.normal(3, 512, 4)} | taps)
    norm = {"x": draw.normal(50, 2, 128), "g": draw.normal(50, 2, 128), "weight": draw.normal(128), "bias": None}
    yield Case(kda.rms_norm_gated, "", norm, ("x", "g", "weight"))
    yield Case(decode_kda_layer, "", decode_kda_layer_arguments(draw), reference=decode_kda_layer_op_by_op)
    experts = {"gate_up": draw.normal(4, 16, 576, scale=0.04), "down": draw.normal(4, 576, 8)}
    router = {"router": draw.normal_fp32(4, 576, scale=0.04), "bias": draw.normal_fp32(4)}
    yield Case(decode_experts, "", {"x": draw.normal(1, 576), "shared": draw.normal(1, 576)} | router | experts)


def decode_experts(**tensors: Any) -> Tensor:
    return experts_step_op(ExpertsStep(**tensors, top_k=2, normalize=True, scale=2.5))[0]


def decode_kda_layer_arguments(draw: Inputs) -> Arguments:
    """One head of 128, a hidden size of 256, and gates of low rank."""
    shapes = [(128, 256)] * 5 + [(1, 256)] + [(128, 128)] * 2
    weights = [draw.normal(*shape, scale=shape[1] ** -0.5) for shape in shapes]
    weights += [draw.normal(384, 1, 4), draw.normal_fp32(1), draw.normal_fp32(128), draw.normal(128)]
    caches = {"window": draw.normal(2, 384, 4), "state": draw.normal_fp32(2, 1, 128, 128, scale=0.1)}
    return {"x": draw.normal(2, 1, 256)} | caches | dict(zip((*FIELDS, *HeadWeights._fields), weights, strict=True))


def decode_kda_layer(x: Tensor, window: Tensor, state: Tensor, **weights: Tensor) -> tuple[Any, ...]:
    """The step that a kernelized KDA layer decodes with."""
    projections = tuple(weights.pop(name) for name in FIELDS)
    spec = LayerSpec(ONE_FIELD_EACH, False, 1, 1, 128, 128, gate_per_channel=True)
    return layer_step(x, projections, HeadWeights(**weights), window, state, spec, False, 1e-6), window, state


def decode_kda_layer_op_by_op(x: Tensor, window: Tensor, state: Tensor, **weights: Tensor) -> tuple[Any, ...]:
    w, x = weights, x[:, :, None]
    projected = linear(x[:, 0, 0], torch.cat([w["q"], w["k"], w["v"]]))
    mixed, window = kda.causal_conv1d_update(projected, window, weight=w["taps"][:, 0], activation="silu")
    q, k, v = mixed[:, None, None].chunk(3, -1)
    forget, gate = (linear(linear(x, w[name]), w[f"{name}_up"]) for name in ("forget", "gate"))
    beta = linear(x, w["beta"])[..., 0].sigmoid()
    options: Arguments = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "inplace_final_state": True}
    o, _ = kda.fused_recurrent_kda(q, k, v, forget, beta, w["A_log"], w["dt_bias"], initial_state=state, **options)
    return kda.rms_norm_gated(o, gate, w["norm"], None, "sigmoid")[:, 0], window, state


def gdn_cases(draw: Inputs) -> Iterator[Case]:
    ops, tokens = gated_delta_rule, ("q", "k", "v", "g", "beta")
    packed = scalar_gate_arguments(draw, "qk", 1, 140, group=2) | states(draw, 3, 2) | documents(0, 70, 70, 135)
    yield Case(ops.chunk_gated_delta_rule, "grouped, packed", packed, (*tokens, "initial_state"))
    if not draw.interpreted:  # long enough for leading segments, which only Hopper's fused scans have
        long = scalar_gate_arguments(draw, "qk", 1, 1600) | states(draw, 1)
        yield Case(ops.chunk_gated_delta_rule, "leading segments", long, (*tokens, "initial_state"))
    small = scalar_gate_arguments(draw, "qk", 2, 100, size=64, dtype=torch.float16)
    yield Case(ops.chunk_gated_delta_rule, "fp16, heads of 64", small, tokens)
    # Each parameter's gradient is one sum of both signs for a head, and has relative accuracy only over several.
    gate = {"g": draw.normal(1, 100, 8), "A_log": draw.normal_fp32(8, scale=0.5), "dt_bias": draw.normal_fp32(8) - 3}
    fused = {"beta": draw.normal(1, 100, 8), "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    raw = scalar_gate_arguments(draw, "qk", 1, 100, group=8) | gate | fused
    yield Case(ops.chunk_gated_delta_rule, "fused gate", raw, (*tokens, "A_log", "dt_bias"))
    steps = scalar_gate_arguments(draw, "qk", 3, 2, group=2) | states(draw, 3, 2)
    yield Case(ops.fused_recurrent_gated_delta_rule, "", steps)
    yield Case(ops.gated_delta_rule_summary, "", scalar_gate_arguments(draw, "k", 1, 100, group=2))
    yield Case(decode_gdn_layer, "", decode_gdn_layer_arguments(draw), reference=decode_gdn_layer_op_by_op)


def decode_gdn_layer_arguments(draw: Inputs) -> Arguments:
    """Qwen3.5's four projections, for one key head and two value heads of 128, and a hidden size of 256."""
    heights = {"qkv": 512, "gate": 256, "beta": 2, "forget": 2}
    weights = {name: draw.normal(height, 256, scale=256**-0.5) for name, height in heights.items()}
    weights |= {"taps": draw.normal(512, 1, 4), "norm": draw.normal(128)}
    weights |= {"A_log": draw.normal_fp32(2), "dt_bias": draw.normal_fp32(2) - 2}
    caches = {"window": draw.normal(2, 512, 4), "state": draw.normal_fp32(2, 2, 128, 128, scale=0.1)}
    return {"x": draw.normal(2, 1, 256)} | caches | weights


def decode_gdn_layer(x: Tensor, window: Tensor, state: Tensor, **weights: Tensor) -> tuple[Any, ...]:
    """The step that a kernelized Gated DeltaNet decodes with."""
    fields = (("q", "k", "v"), ("gate",), ("beta",), ("forget",))
    projections = tuple(weights.pop("".join(names)) for names in fields)
    spec = LayerSpec(fields, False, 1, 2, 128, 128, gate_per_channel=False)
    return (
        layer_step(x, projections, HeadWeights(None, None, **weights), window, state, spec, True, 1e-6),
        window,
        state,
    )


def decode_gdn_layer_op_by_op(x: Tensor, window: Tensor, state: Tensor, **weights: Tensor) -> tuple[Any, ...]:
    projected, gate, beta, forget = (linear(x, weights[name]) for name in ("qkv", "gate", "beta", "forget"))
    mixed, window = kda.causal_conv1d_update(projected, window, weight=weights["taps"][:, 0], activation="silu")
    q, k, v = mixed.unflatten(2, (4, 128)).split([1, 1, 2], 2)
    options: Arguments = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "inplace_final_state": True}
    options |= {"A_log": weights["A_log"], "dt_bias": weights["dt_bias"], "initial_state": state}
    o, _ = gated_delta_rule.fused_recurrent_gated_delta_rule(q, k, v, forget, beta=beta.sigmoid(), **options)
    return kda.rms_norm_gated(o, gate.view_as(o), weights["norm"], None, "swish").flatten(2), window, state


def comba_cases(draw: Inputs) -> Iterator[Case]:
    chunks = scalar_gate_arguments(draw, "qkp", 2, 100) | states(draw, 2)
    yield Case(comba.chunk_comba, "", chunks, ("q", "k", "v", "p", "g", "beta", "initial_state"))
    yield Case(comba.fused_recurrent_comba, "", scalar_gate_arguments(draw, "qkp", 3, 2) | states(draw, 3))
    yield Case(comba.comba_summary, "", scalar_gate_arguments(draw, "kp", 1, 100))


def cp_cases(draw: Inputs) -> Iterator[Case]:
    transitions, offsets = draw.normal_fp32(2, 3, 1, 2, 128, 128, scale=0.1)
    yield Case(cp.merge_summaries, "", {"transitions": transitions, "offsets": offsets})


def indexer_arguments(draw: Inputs, queries: int, keys: int, dtype: torch.dtype) -> Arguments:
    """Small integers: their logits are exact, so the top-k indices must equal the reference's."""
    q, k = (draw.integers(-2, 3, *shape).to(dtype) for shape in ((queries, 64, 128), (keys, 128)))
    ends = torch.arange(keys - queries, keys, dtype=torch.int32) + 1
    return {"q": q, "k": k, "weights": draw.integers(-3, 4, queries, 64).float(), "starts": ends % 7, "ends": ends}


def attention_arguments(
    draw: Inputs, queries: int, heads: int, keys: int = 300, dtype: torch.dtype | None = None
) -> Arguments:
    """DeepSeek V3.2's widths. Some indices are −1."""
    q, kv = draw.normal(queries, heads, 576, dtype=dtype), draw.normal(keys, 576, dtype=dtype)
    return {"q": q, "kv": kv, "indices": draw.integers(-keys // 15, keys, queries, 200).clamp(min=-1)}


def dsa_cases(draw: Inputs) -> Iterator[Case]:
    many = 3 if draw.interpreted else 140  # more queries than a card has SMs
    yield Case(dsa.indexer_logits, "", indexer_arguments(draw, many, 400, draw.dtype))
    yield Case(dsa.topk_indices, "", {"logits": draw.normal_fp32(3, 20_000), "topk": 2048})
    fp8 = torch.float8_e4m3fn if draw.has_fp8 else draw.dtype
    yield Case(dsa.indexer_topk, "fp8" * draw.has_fp8, indexer_arguments(draw, many, 400, fp8) | {"topk": 100})

    starts = draw.integers(0, 200, many)
    window = {"starts": starts, "ends": starts + 70, "sink": draw.normal_fp32(64)}
    values = {"value_dim": 512, "return_lse": True}
    wide = attention_arguments(draw, many, 64) | window | values
    yield Case(dsa.sparse_attention, "64 heads, a window and a sink", wide, ("q", "kv", "sink"))
    narrow = attention_arguments(draw, 2, 16, keys=10_000) | values  # enough keys for Hopper's backward to sort
    yield Case(dsa.sparse_attention, "16 heads, split-KV", narrow, ("q", "kv"))
    if not draw.interpreted:  # on Hopper, only this case takes the portable backward
        half = attention_arguments(draw, many, 64, dtype=torch.float16) | window | values
        yield Case(dsa.sparse_attention, "fp16, a window and a sink", half, ("q", "kv", "sink"))
    small = {"q": draw.normal_fp32(2, 4, 64), "kv": draw.normal_fp32(90, 64), "indices": draw.integers(0, 90, 2, 40)}
    yield Case(dsa.sparse_attention, "fp32, keys of 64", small)
    if draw.has_fp8:
        yield Case(write_fp8_cache, "", {"kv": draw.normal(3, 576), "positions": torch.tensor([2, -1, 0])})
        yield Case(dsa.quantize_fp8, "", {"x": draw.normal(5, 64, 128)})
        fields = draw.normal(300, 512, dtype=fp8), draw.normal_fp32(300, 4).sigmoid(), draw.normal(300, 64)
        cache = torch.cat([field.view(torch.uint8) for field in fields], 1)
        yield Case(dsa.sparse_attention, "fp8 cache", attention_arguments(draw, 2, 64) | {"kv": cache} | values)

    indexer = {"index_q": draw.normal(3, 64, 128), "index_k": draw.normal(300, 128)}
    indexer["weights"] = draw.normal_fp32(3, 64, scale=0.01)
    yield Case(dsa.indexer_kl_loss, "", indexer | attention_arguments(draw, 3, 64), tuple(indexer))
    lse = draw.normal_fp32(3, 64) + torch.tensor([[10], [50], [150]])  # the last query's probabilities underflow
    yield Case(dsa.indexer_kl_loss, "under a sink", indexer | attention_arguments(draw, 3, 64) | {"lse": lse})
    lse = draw.normal_fp32(3, 128) + 6
    yield Case(dsa.indexer_kl_loss, "128 heads", indexer | attention_arguments(draw, 3, 128) | {"lse": lse})
    yield from dsa_layer_cases(draw)


def dsa_layer_cases(draw: Inputs) -> Iterator[Case]:
    """The ops that only the layers call, at DeepSeek V3.2's widths."""
    length = 20 if draw.interpreted else 700
    shapes = {"q": (1, length, 2, 192), "kv": (1, length, 2, 256), "k_rope": (1, length, 64)}
    operands = {name: draw.normal(*shape) for name, shape in shapes.items()}
    ends = torch.arange(1, length + 1, dtype=torch.int32)[None]
    indices = {"indices": draw.normal_fp32(1, length, length).topk(length // 3).indices.int()}
    yield Case(expanded_attention, "indices", operands | indices, tuple(operands))
    ranges = {"starts": ends // 3, "ends": ends}
    yield Case(expanded_attention, "ranges", operands | ranges, tuple(operands))
    portable = {"q": draw.normal(1, length, 2, 80), "kv": draw.normal(1, length, 2, 160)}
    yield Case(expanded_attention, "heads of 80", portable | indices, tuple(portable))
    indexer = {"index_q": draw.normal(1, length, 64, 128), "index_k": draw.normal(1, length, 128)}
    indexer["weights"] = draw.normal_fp32(1, length, 64, scale=0.01)
    yield Case(warm_up_loss, "", indexer | ranges | operands, tuple(indexer))
    up = {"weight": draw.normal(2 * 256, 512, scale=0.05), "lora_a": draw.normal(8, 512), "lora_b": draw.normal(512, 8)}
    yield Case(absorb_and_expand, "", up | {"q": draw.normal(3, 2, 192)})
    step = {name: draw.normal(2, 1, 1024) for name in ("values", "gates")} | {"tail": draw.normal(2, 8, 2048)}
    yield Case(compress_step, "", step | {"bias": draw.normal_fp32(4, 1024), "counts": torch.tensor([7, 8, 1, 2])})
    yield Case(normed_rope, "", {"x": draw.normal(2, 3, 64, 512), "angles": draw.normal_fp32(1, 3, 32)}, ("x",))


def expanded_attention(**tensors: Any) -> Tensor:
    absent: Arguments = dict.fromkeys(("k_rope", "sink", "indices", "starts", "ends"))
    return expanded_op(Expanded(**absent | tensors, scale=0.07))[0]


def warm_up_loss(**tensors: Any) -> Tensor:
    shifts = tensors["q"].new_zeros(tensors["q"].shape[:3], dtype=torch.float32).mT
    return warm_up_op(WarmUp(**tensors, shifts=shifts, scale=0.07, group=1, with_gradients=True))[0]


def write_fp8_cache(kv: Tensor, positions: Tensor) -> Tensor:
    """Keys of 16 bits in both runs, so that both round them alike."""
    cache = kv.new_zeros(4, 656, dtype=torch.uint8)
    dsa.write_fp8_cache(kv.bfloat16(), cache, positions)
    return cache


def absorb_and_expand(q: Tensor, **factors: Any) -> Tensor:
    up = Factored(**factors, lora_scale=0.01)
    return absorb_op(absorb_op(q, up, 128, True)[..., :512], up, 128, False)


def compress_step(**tensors: Any) -> tuple[Tensor, Tensor]:
    key, _, tail = compress_step_op(Step(**tensors))
    return key, tail


def normed_rope(x: Tensor, angles: Tensor) -> Tensor:
    return rotate(x, Rotation(angles.cos(), angles.sin(), 448, True, True, eps=1e-6))


def hc_cases(draw: Inputs) -> Iterator[Case]:
    width = 256 if draw.interpreted else 4096  # so that the pipelined loops take several steps, and could race

    def streams(tokens: int) -> Arguments:
        return {"x": draw.normal(tokens, 4, width)}

    def mix(tokens: int) -> Arguments:
        gates = {"post": draw.normal_fp32(tokens, 4).sigmoid(), "comb": draw.normal_fp32(tokens, 4, 4).softmax(-1)}
        return {"y": draw.normal(tokens, width)} | streams(tokens) | gates

    def weights(rows: int = 24, scales: int = 3) -> Arguments:
        fn, scale = draw.normal_fp32(rows, 4 * width, scale=0.48 * width**-0.5), draw.normal_fp32(scales).sigmoid()
        return {"fn": fn, "scale": scale, "base": draw.normal_fp32(rows)}

    def post_then_pre(y: Tensor, x: Tensor, post: Tensor, comb: Tensor, **pre_weights: Any) -> tuple[Any, ...]:
        """All in fp32, except that `hc_pre` sees the new streams rounded, as it does in the fused op."""
        exact = hc.hc_post(y, x, post, comb)
        rounded = exact + (exact.to(draw.dtype) - exact).detach()
        return exact, *hc.hc_pre(rounded, **pre_weights)

    many = 70 if draw.interpreted else 1100  # from 1,025 on, `hc_post_pre` fuses the mix with the projection
    for op, arguments, reference in (
        (hc.hc_pre, streams(70) | weights(), None),
        (hc.hc_post, mix(5), None),
        (hc.hc_post_pre, mix(many) | weights(), post_then_pre),
        (hc.hc_head, streams(5) | weights(4, 1), None),
    ):
        yield Case(op, "", arguments, tuple(arguments), reference)
    yield Case(hc.hc_post_pre, "decoding", mix(2) | weights(), reference=post_then_pre)


FAMILIES = {"kda": kda_cases, "gdn": gdn_cases, "comba": comba_cases, "cp": cp_cases, "dsa": dsa_cases, "hc": hc_cases}
