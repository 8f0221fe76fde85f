"""Seeded calls that launch every DSA tiling on a GPU, against the oracle. The interpreter shows no compiler's fault.

A call's row in the tables fixes its tilings, and its seed draws all else.
"""

import itertools
import random

import pytest
import torch
import triton

from helpers.cases import converted, results, with_tensors
from helpers.dsa_cases import (
    ATTENTION,
    ATTENTIONS,
    FEW,
    FP8,
    LOGITS,
    LOSS,
    MANY,
    TOPK,
    assert_accurate,
    check_dsa,
    check_topk,
    with_index_tensors,
)
from helpers.promises import step
from helpers.support import gattn, pretend_to_be

dsa = gattn.ops.dsa
ATTENTION_CHOOSERS = [
    (dsa.attention.fwd, "choose_tiling"),
    (dsa.attention.bwd_dq, "choose_tiling"),
    (dsa.attention.bwd_dkv, "choose_range_tiling"),
    (dsa.loss.target, "choose_tiling"),
]
CHOOSERS = [
    *ATTENTION_CHOOSERS,
    (dsa.attention.bwd_dkv, "choose_topk_tiling"),
    *((module, "choose_config") for module in (dsa.indexer.logits, dsa.topk.kernels, dsa.loss.divergence)),
]
HEADS = {16: (1, 16), 32: (17, 32), 64: (33, 64), 128: (65, 130)}
# D, and how much of it is k_rope.
ALIGNED = [(D, R) for D in (128, 192, 256, 320, 448, 512, 576) for R in (0, 64)] + [(64, 0), (384, 64)]
WIDTHS = {
    "aligned": ALIGNED,
    "ragged": [(72, 0), (100, 36), (384, 0), (256, 128), (640, 0)],
    "fp32": [(40, 0), (96, 32), (192, 0)],
    "sm_89": ALIGNED,  # that card's tilings, whatever card runs them
}
# The keys, the heads, and what a query attends to: "picks" are its top-k indices. A row's text is its seed.
ATTENTION_CALLS = [
    *itertools.product(["aligned"], HEADS, ["picks", "range", "picks and range"]),
    *itertools.product(["ragged", "sm_89"], [16, 32, 128], ["picks and range"]),
    *itertools.product(["fp32"], [16, 64], ["picks and range"]),
]
# The keys, the attention's heads, and the indexer's heads and width.
LOSS_CALLS = [
    ("aligned", 16, 64, 128),
    ("aligned", 32, 32, 64),
    ("aligned", 32, 16, 256),
    ("aligned", 64, 16, 128),
    ("aligned", 128, 128, 72),
    ("ragged", 32, 32, 128),
    ("sm_89", 128, 64, 256),
    ("fp32", 64, 32, 64),
]
# The card, the type, the heads and the queries.
INDEXER_CALLS = [
    *itertools.product([90], [FP8, torch.bfloat16], HEADS, [FEW, MANY]),
    *itertools.product([89], [FP8, torch.float16, torch.float32], [16, 64], [FEW, MANY]),
]
# Q, N and topk: for each tile, many rows, few rows, and a row in splits.
TOPK_CALLS = [
    (Q, times * topk + 3, topk)
    for topk in (300, 1024, 2048, 4096, 5000)
    for Q, times in [(300, 5), (FEW, 3), (FEW, 9), (1, 40)]
]


def draw_sizes(choose, keys, heads, monkeypatch):
    if keys == "sm_89":
        pretend_to_be(89, monkeypatch)
    D, R = choose.choice(WIDTHS[keys])
    dtype = torch.float32 if keys == "fp32" else choose.choice([torch.bfloat16, torch.float16])
    sizes = {"H": choose.randint(*HEADS[heads]), "D": D, "R": R, "dtype": dtype, "N": 640}
    return sizes | {"topk": choose.choice([320, 333]), "seed": choose.randrange(1000)}  # several steps of each loop


def with_drawn_index_type(choose, case):
    return with_index_tensors(case, torch.Tensor.long) if choose.random() < 0.3 else case


def with_gaps_between_blocks(x):
    return torch.cat([x, torch.full_like(x[:, :1], torch.nan)], 1)[:, :-1]


def draw_attention(call, monkeypatch):
    """A case, and whether to run it in deterministic mode."""
    (keys, heads, selection), choose = call, random.Random(str(call))
    sizes = draw_sizes(choose, keys, heads, monkeypatch)
    D, page = sizes["D"], choose.choice([None, None, 5, 64])
    sizes |= {"value_dim": choose.choice([D, D - sizes["R"], choose.randint(D // 4, D)]), "sink": choose.random() < 0.5}
    Q = MANY if selection == "picks" else choose.choice([1, FEW, MANY]) if selection == "range" else FEW
    case = ATTENTION.case(Q, window=0 if selection == "picks" else 300, page=page, **sizes)
    if selection == "range":
        case["indices"] = None
    if page and choose.random() < 0.5:
        case = with_tensors(case, with_gaps_between_blocks, ["kv", "k_rope"])
    return with_drawn_index_type(choose, case), choose.random() < 0.2


def draw_loss(call, monkeypatch):
    (keys, heads, index_heads, index_width), choose = call, random.Random(str(call))
    sizes = draw_sizes(choose, keys, heads, monkeypatch)
    sizes |= {"index_heads": choose.randint(*HEADS[index_heads]), "index_width": index_width}
    case = LOSS.case(MANY, lse=choose.random() < 0.5, group=choose.choice([None, None, 2]), **sizes)
    return with_drawn_index_type(choose, case), choose.random() < 0.3


def draw_indexer(call, monkeypatch):
    (arch, dtype, heads, Q), choose = call, random.Random(str(call))
    pretend_to_be(arch, monkeypatch)
    sizes = {"H": choose.randint(*HEADS[heads]), "D": choose.choice([32, 64, 100, 128, 128]), "dtype": dtype}
    case = LOGITS.case(Q, N=1280, page=choose.choice([None, None, 5, 64]), seed=choose.randrange(1000), **sizes)
    case = with_drawn_index_type(choose, case)
    return with_tensors(case, lambda x: x[:1].expand(x.shape), ["block_table"] * (Q == MANY)), False


def each(calls):
    return pytest.mark.parametrize("call", calls, ids=lambda call: ", ".join(map(str, call)))


@pytest.mark.gpu
@each(ATTENTION_CALLS)
def test_attention(call, monkeypatch):
    case, deterministic = draw_attention(call, monkeypatch)
    check_dsa(ATTENTION, case, deterministic=deterministic)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["deepseek_v32, k_rope", "hy_v4", "16 heads", "deepseek_v4"])
def test_frozen_keys(model):
    """The query's gradient then stores nothing for theirs, and so is another kernel."""
    case = ATTENTION.case(MANY, **{"N": 640, "topk": 333} | ATTENTIONS[model])
    expected = results(ATTENTION.oracle, converted(case, torch.Tensor.double))["dq"]
    found = results(lambda q: ATTENTION(**case | {"q": q}), {"q": case["q"]})["dq"]
    assert_accurate({"dq": found}, {"dq": expected}, torch.bfloat16)


@pytest.mark.gpu
@each(INDEXER_CALLS)
def test_indexer(call, monkeypatch):
    check_dsa(LOGITS, draw_indexer(call, monkeypatch)[0])


@pytest.mark.gpu
@each(LOSS_CALLS)
def test_loss(call, monkeypatch):
    case, deterministic = draw_loss(call, monkeypatch)
    check_dsa(LOSS, case, deterministic=deterministic)


@pytest.mark.gpu
@each(TOPK_CALLS)
def test_topk(call):
    Q, N, topk = call
    check_topk(TOPK.case(Q, N=N, topk=topk))


def ask_for_every_tiling(monkeypatch):
    """The choosers look only at shapes and types."""
    for arch, dtype, D in itertools.product(
        [80, 89, 90, 100], [torch.bfloat16, torch.float32], [64, 100, 128, 256, 576, 640]
    ):
        pretend_to_be(arch, monkeypatch)
        kv = torch.empty(1, D, dtype=dtype)
        keys = dsa.common.keys.keys_of(kv, None)
        for Q, H in itertools.product([1, FEW, MANY], [1, 16, 17, 32, 33, 64, 65, 128, 256]):
            q = kv.expand(Q, H, D)
            for module, name in ATTENTION_CHOOSERS:
                getattr(module, name)(q, keys)
            dsa.attention.bwd_dkv.choose_topk_tiling(q)
            dsa.loss.divergence.choose_config(q, kv)
            for x in (q, kv.to(FP8).expand(Q, H, D)):
                dsa.indexer.logits.choose_config(dsa.common.arguments.Indexer(x, x[0], *[None] * 5), Q == MANY)
    for Q, N, topk in itertools.product([1, FEW, MANY, 10**4], [10**3, 10**5, 10**7], [2**n for n in range(17)]):
        dsa.topk.kernels.choose_config(Q, N, topk)


def make_the_calls(monkeypatch):
    monkeypatch.setattr(gattn.ops.utils.launch, "interpreter_is_patched", lambda: True)  # it would launch a probe
    monkeypatch.setattr(triton.runtime.jit.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    for form, draw, calls in [
        (ATTENTION, draw_attention, ATTENTION_CALLS),
        (LOSS, draw_loss, LOSS_CALLS),
        (LOGITS, draw_indexer, INDEXER_CALLS),
    ]:
        for call in calls:
            pretend_to_be(90, monkeypatch)
            step(form, draw(call, monkeypatch)[0], form.trains)
    for call in TOPK_CALLS:
        dsa.topk.kernels.choose_config(*call)


def choices_made_by(calls):
    chosen = set()

    def recording(choose):
        def record(*arguments):
            config = choose(*arguments)
            # The number of splits is not compiled in: there are some or none.
            compiled = config._replace(splits=config.splits > 1) if hasattr(config, "splits") else config
            chosen.add((choose.__module__, choose.__name__, compiled))
            return config

        return record

    with pytest.MonkeyPatch.context() as monkeypatch:
        for module, name in CHOOSERS:
            monkeypatch.setattr(module, name, recording(getattr(module, name)))
        calls(monkeypatch)
    return chosen


def test_the_calls_reach_every_tiling():
    """No kernel runs, so a tiling that no call reaches is found without a GPU."""
    assert choices_made_by(make_the_calls) == choices_made_by(ask_for_every_tiling)
