"""One call of each op on the cases of the other benchmarks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from dsa import workloads as dsa
from gdn import workloads as gdn
from hc import workloads as hc
from kda import workloads as kda

Inputs = dict[str, Any]  # an op's arguments, by name


class Case(NamedTuple):
    op: str
    label: str
    inputs: Callable[[], Inputs]
    trains: bool = False  # then its forward keeps what the backward needs, and both are timed
    deterministic: bool = False

    @property
    def name(self) -> str:
        return f"{self.op}, {self.label}{', training' * self.trains}"


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def delta_inputs(case: kda.Case, form: str) -> Inputs:
    inputs = kda.delta_inputs(case) | {"use_qk_l2norm_in_kernel": True}
    if form == "summary":
        del inputs["q"]
    elif form == "decode":
        state = random(case.batch, case.heads, kda.HEAD_SIZE, kda.HEAD_SIZE, dtype=torch.float32)
        inputs |= {"initial_state": state, "output_final_state": True}
    return inputs


def fused_gate_inputs(case: kda.Case) -> Inputs:
    """As the models' layers call it."""
    inputs = delta_inputs(case, "chunk")
    A_log, dt_bias = (random(size, dtype=torch.float32) for size in (case.heads, case.heads * kda.HEAD_SIZE))
    gates = {"g": torch.randn_like(inputs["q"]), "A_log": A_log, "dt_bias": dt_bias}
    return inputs | gates | {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


def padded_offsets_inputs() -> Inputs:
    """Eight documents, and then 1,000 empty ones."""
    offsets = (torch.arange(1009, dtype=torch.int32, device="cuda") * 1024).clamp(max=8192)
    return delta_inputs(kda.CHUNK_CASES[0], "chunk") | {"cu_seqlens": offsets}


def delta_cases() -> Iterator[Case]:
    for trains in (False, True):
        for case in (*kda.CHUNK_CASES, kda.FP16_CASE, kda.SMALL_CASE, *kda.COMBA_CASES):
            yield Case(f"chunk_{case.family}", case.name, partial(delta_inputs, case, "chunk"), trains)
        yield Case("chunk_kda", "fused gate", partial(fused_gate_inputs, kda.CHUNK_CASES[0]), trains)
    yield Case("chunk_kda", "padded offsets", padded_offsets_inputs, trains=True)
    for case in (*kda.DECODE_CASES, *kda.COMBA_DECODE_CASES):
        yield Case(f"fused_recurrent_{case.family}", case.name, partial(delta_inputs, case, "decode"))
    for case in (kda.CHUNK_CASES[0], kda.COMBA_CASES[0]):
        yield Case(f"{case.family}_summary", case.name, partial(delta_inputs, case, "summary"))

    def summaries() -> Inputs:
        transitions, offsets = random(2, 8, 1, 32, 128, 128, dtype=torch.float32)
        return {"transitions": transitions / 16, "offsets": offsets}

    yield Case("merge_summaries", "8 ranks, H32", summaries)


def gated_delta_inputs(case: gdn.Case, fused: bool) -> Inputs:
    inputs = gdn.chunk_inputs(case)
    if fused:
        inputs |= {name: random(case.value_heads, dtype=torch.float32) - 2 for name in ("A_log", "dt_bias")}
        inputs |= dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
    return inputs


def gated_delta_cases() -> Iterator[Case]:
    op, grouped = f"chunk_{gdn.FAMILY}", gdn.CHUNK_CASES[3]
    for trains in (False, True):
        for case in (gdn.CHUNK_CASES[0], grouped):
            yield Case(op, case.name, partial(gated_delta_inputs, case, fused=False), trains)
        yield Case(op, "fused gate", partial(gated_delta_inputs, grouped, fused=True), trains)
    for step in gdn.DECODE_CASES:
        yield Case(f"fused_recurrent_{gdn.FAMILY}", step.name, partial(delta_inputs, step, "decode"))
    summarised = kda.CHUNK_CASES[0]._replace(family=gdn.FAMILY)
    yield Case(f"{gdn.FAMILY}_summary", summarised.name, partial(delta_inputs, summarised, "summary"))


def layer_inputs(case: kda.LayerCase) -> Inputs:
    *inputs, weight = (random(*shape) for shape in case.shapes)
    if case.op == "causal_conv1d":
        return {"x": inputs[0], "weight": weight, "activation": "silu"}
    return {"x": inputs[0], "g": inputs[1], "weight": weight, "bias": None, "activation": "sigmoid"}


def layer_cases() -> Iterator[Case]:
    for case in kda.LAYER_CASES:
        yield Case(case.op, case.name, partial(layer_inputs, case), trains=True)

    def step() -> Inputs:
        return {"x": random(128, 12288), "cache": random(128, 12288, 4), "weight": random(12288, 4)}

    yield Case("causal_conv1d_update", "B128 D12288", step)


def hc_inputs(case: hc.Case, op: str) -> Inputs:
    inputs = hc.hc_inputs(case)._asdict()
    weights = {name: inputs.pop(name) for name in ("fn", "scale", "base")}
    if op == "head":
        weights = {name: x[: 1 if name == "scale" else hc.STREAMS] for name, x in weights.items()}
    return (inputs if "post" in op else {"x": inputs["x"]}) | ({} if op == "post" else weights)


def hc_cases() -> Iterator[Case]:
    for case in hc.CASES:
        for op in ("pre", "post", "post_pre", "head"):
            yield Case(f"hc_{op}", case.name, partial(hc_inputs, case, op), trains=not case.decodes)


def fp8_writer_inputs() -> Inputs:
    cache = torch.zeros(131_072, 656, dtype=torch.uint8, device="cuda")
    return {"kv": random(4096, 576), "cache": cache, "positions": torch.randperm(len(cache), device="cuda")[:4096]}


def dsa_cases() -> Iterator[Case]:
    yield Case("write_fp8_cache", "4,096 keys", fp8_writer_inputs)
    yield Case("quantize_fp8", "Q4096 H64", lambda: {"x": random(4096, 64, dsa.INDEX_WIDTH)})
    fewer_heads = [dsa.Case(f"Indexer bf16 H{heads}", dsa.LOGITS, index_heads=heads) for heads in (32, 16)]
    for case in (*dsa.CASES, *fewer_heads):
        yield Case(case.op, case.name, partial(dsa.dsa_inputs, case), case.has_gradients, case.deterministic)


GROUPS = (delta_cases, gated_delta_cases, layer_cases, hc_cases, dsa_cases)
CASES = {case.name: case for cases in GROUPS for case in cases()}
