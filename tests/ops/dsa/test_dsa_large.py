"""The DSA ops past 65,535 programs and 2^31 elements, and the memory that they take."""

import pytest
import torch

from helpers import oracle
from helpers.cases import assert_same_bits, converted, exact_in_every_type, sampler, with_tensors
from helpers.dsa_cases import (
    ATTENTION,
    ATTENTIONS,
    FORMS,
    FP8,
    INDEXER_TOPK,
    KEY_INPUTS,
    LOSS,
    QUERY_INPUTS,
    assert_accurate,
    check_any,
    each,
    each_fullest_op,
)
from helpers.support import DEVICE

pytestmark = pytest.mark.gpu

PAST_32_BITS = 2**31 + 2**27
SHARED_GRADIENTS = ["dindex_k", "dkv", "dk_rope", "dsink"]
TRAINED = {"sparse_attention": ["q", "kv", "k_rope", "sink"], "indexer_kl_loss": ["index_q", "index_k", "weights"]}


def lean_results(form, function, case, rows=slice(None)):
    """Like `results`, but with no spare copies, and with a loss on the queries `rows` alone."""
    leaves = {name: case[name].detach().requires_grad_() for name in TRAINED.get(form.op, []) if name in case}
    outputs = function(**case | leaves)
    found = converted(outputs, torch.Tensor.detach)
    if leaves:
        y = next(iter(outputs.values()))
        dy = torch.zeros_like(y)
        dy[rows] = exact_in_every_type(sampler(99)(*dy[rows].shape)).to(dy)
        found |= zip([f"d{name}" for name in leaves], torch.autograd.grad(y, [*leaves.values()], dy), strict=True)
    return found


def check_queries(form, case, rows, found=None):
    """The results of a slice of the queries, which also make all of the keys' gradients."""
    found = found or lean_results(form, form, case, rows)
    found = {name: x if name in SHARED_GRADIENTS else x[rows] for name, x in found.items()}
    small = with_tensors(case, lambda x: x[rows], QUERY_INPUTS)
    if form.op == "indexer_topk":
        assert_best_keys(found["indices"], small)
    elif form.op in ("quantize_fp8", "topk_indices"):
        assert_same_bits(found, form(**small))
    else:
        expected = lean_results(form, form.oracle, converted(small, torch.Tensor.double))
        assert_accurate(found, expected, torch.bfloat16)


def assert_best_keys(indices, case):
    """No key that was left out beats a chosen one by more than the logits' error."""
    logits = oracle.indexer_logits(**{name: x for name, x in case.items() if name != "topk"})
    for row, chosen in zip(logits, indices, strict=True):
        count = min(case["topk"], int(row.isfinite().sum()))
        assert (chosen[count:] == -1).all() and (chosen[:count] >= 0).all() and (chosen[:count].diff() > 0).all()
        slack = 2e-3 * row[row.isfinite()].abs().max()
        assert row[chosen[:count]].min() + slack >= row.index_fill(0, chosen[:count].long(), -torch.inf).max()


def check_repeated_queries(form, Q, **sizes):
    """37 queries again and again. The last are held to the oracle, and all others to the last."""
    times = Q // 37 + 1
    case = form.case(37) if form.op == "quantize_fp8" else form.case(37, **sizes)
    case = with_tensors(case, lambda x: x.repeat(times, *[1] * (x.ndim - 1)), QUERY_INPUTS)
    found = lean_results(form, form, case, slice(-37, None))
    check_queries(form, case, slice(-37, None), found)
    for name in found.keys() & {"out", "lse", "loss", "scale", "logits"}:
        for repeats in found[name].unflatten(0, (times, 37)).split(4096):
            assert torch.isclose(repeats, found[name][-37:], rtol=1e-2, atol=1e-4).all(), name


@each("logits", "quantize", "topk", "indexer_topk", "paged logits", "paged attention", "pooled loss")
def test_more_than_65535_queries(form):
    check_repeated_queries(form, 70001)


@pytest.mark.large
@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        ("logits", {"N": 512}),
        ("quantize", {}),
        ("topk", {"N": 512, "topk": 512}),
        ("indexer_topk", {}),
        ("attention", {"N": 4096, "value_dim": 32}),
        ("loss", {"N": 4096}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_queries_and_results_past_32_bit_offsets(form, sizes):
    """They have 512 elements for each query, or more. Nor would 65,535 groups of queries hold them."""
    check_repeated_queries(FORMS[form], PAST_32_BITS // 512, **sizes)


def after_unused_keys(case, count):
    """The same case, with its keys at the end of a cache that has `count` more rows or blocks."""

    def at_the_end(x):
        whole = x.new_zeros(count + len(x), *x.shape[1:])
        whole[count:] = x
        return whole

    moved = with_tensors(case, at_the_end, KEY_INPUTS)
    names = ["block_table"] if "block_table" in case else ["indices", "starts", "ends"]
    return with_tensors(moved, lambda x: x.where(x < 0, x + count), names)


@pytest.mark.large
@each("logits", "indexer_topk", "attention", "loss", "paged logits", "paged attention")
def test_keys_past_32_bit_offsets(form):
    case = form.case(2)
    count = PAST_32_BITS // 32 // (16 if "block_table" in case else 1)
    found = lean_results(form, form, after_unused_keys(case, count))
    for name in found.keys() & {"dindex_k", "dkv", "dk_rope"}:
        assert not found[name][:count].any(), name
        found[name] = found[name][count:]
    if form is FORMS["logits"]:
        assert found["logits"][:, :count].isneginf().all()
        found["logits"] = found["logits"][:, count:]
    if form is INDEXER_TOPK:
        found["indices"] -= count
    check_queries(form, case, slice(None), found)


@pytest.mark.large
def test_a_models_attention_past_32_bit_offsets():
    """At the sizes of Hopper's kernels: first the queries, then the keys and their sums."""
    sizes, count = ATTENTIONS["glm_moe_dsa"], PAST_32_BITS // 576
    check_repeated_queries(ATTENTION, PAST_32_BITS // (64 * 512), **sizes)
    case = ATTENTION.case(**sizes)
    found = lean_results(ATTENTION, ATTENTION, after_unused_keys(case, count))
    assert not found["dkv"][:count].any()
    check_queries(ATTENTION, case, slice(None), found | {"dkv": found["dkv"][count:]})


@pytest.mark.large
@each_fullest_op
def test_strides_past_32_bits(form, deterministic):
    """Few rows, far apart in a large buffer: the stride fits 32 bits, but not its product with the last row."""
    case = form.case()
    expected = lean_results(form, form, case)
    for name, x in case.items():
        if torch.is_tensor(x) and x.ndim > 1:
            stride = PAST_32_BITS // (len(x) - 1) // 16 * 16
            spread = torch.empty_strided(x.shape, (stride, *x.stride()[1:]), dtype=x.dtype, device=DEVICE).copy_(x)
            assert_same_bits(lean_results(form, form, case | {name: spread}), expected)
            del spread


def test_a_decode_step_of_1024_sequences_with_64_heads():
    form = FORMS["paged attention"]
    check_any(form, form.case(1024, H=64))


def causal(Q, N):
    ends = torch.arange(N - Q, N, dtype=torch.int32, device=DEVICE) + 1
    return {"starts": torch.zeros_like(ends), "ends": ends}


def with_peak_memory(function):
    """What `function` returns, and the most that it held beyond that."""
    torch.cuda.reset_peak_memory_stats()
    found = function()
    return found, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


@pytest.mark.large
@pytest.mark.parametrize(("Q", "N"), [(131072, 131072), (4096, 800000)])
@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16], ids=str)
def test_indexer_topk_holds_at_most_1_gib(Q, N, dtype):
    case = INDEXER_TOPK.case(Q, N=N, H=64, D=128, dtype=dtype, topk=2048, **causal(Q, N))
    found, extra = with_peak_memory(lambda: INDEXER_TOPK(**case))
    assert extra <= 2**30
    check_queries(INDEXER_TOPK, case, slice(0, Q, (Q - 1) // 3), found)


def test_the_loss_never_holds_a_number_for_each_query_head_and_selected_key():
    case = LOSS.case(4096, N=4096, index_heads=64, index_width=128, H=128, D=576, R=64, topk=2048)
    rows = slice(0, 4096, 455)
    found, extra = with_peak_memory(lambda: lean_results(LOSS, LOSS, case, rows))
    assert extra < 4096 * 64 * 2048 * 2  # bf16, for the indexer's heads, which are the fewer
    check_queries(LOSS, case, rows, found)


@pytest.mark.large
def test_attention_at_the_size_of_a_training_step():
    case = ATTENTION.case(4096, N=8192, H=128, D=576, value_dim=512, topk=2048)
    check_queries(ATTENTION, case, slice(0, 4096, 455))
