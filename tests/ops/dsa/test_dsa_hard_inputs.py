"""Kinds of input that have broken other libraries' DSA. Graphs, ties and large sizes have their own files."""

import pytest
import torch

from helpers.cases import (
    assert_same_bits,
    between_nans,
    converted,
    fused_slice,
    guarded_results,
    misaligned,
    results,
    reversed_dimensions,
    with_tensors,
)
from helpers.dsa_cases import (
    ATTENTION,
    FORMS,
    KEY_INPUTS,
    QUERY_INPUTS,
    assert_accurate,
    check_any,
    check_dsa,
    each,
    each_form,
    each_fullest_op,
    few_and_many,
    integers,
    with_index_tensors,
    with_nan_in_unused_keys,
)
from helpers.promises import check_another_gpu, check_device_guards, check_nothing_is_copied

pytestmark = pytest.mark.usefixtures("each_path")

WITH_KEYS = [name for name in FORMS if name != "quantize"]
WITH_RANGES = ["logits", "topk", "paged indexer_topk", "paged attention", "ranged loss"]
PAGED = ["paged logits", "paged indexer_topk", "paged attention"]
each_trained_form = each("paged attention", "pooled loss", "ranged loss")


@each_form
def test_no_queries(form):
    check_any(form, form.case(0))


@each(*WITH_KEYS)
def test_no_keys(form):
    case = form.case(2, N=0)
    check_any(form, case)
    if "block_table" in case:  # pages, but no blocks behind them
        check_any(form, with_tensors(form.case(2), lambda x: x[:0], KEY_INPUTS))


@each("topk", "indexer_topk", "attention", "paged attention", "loss", "pooled loss")
def test_a_topk_of_zero(form):
    check_any(form, form.case(2, topk=0))


@each("topk", "indexer_topk", "attention", "loss")
def test_a_topk_past_the_number_of_keys(form):
    check_any(form, form.case(2, N=16, topk=48))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@each(*WITH_RANGES)
def test_ranges_that_are_short_empty_reversed_or_out_of_bounds(form, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    bounds = [(5, 5), (159, 160), (1, 64), (63, 128), (90, 20), (-9, -2), (160, 999), (low, high), (high, low)]
    if dtype == torch.int64:
        bounds[:4] = [(2**32 + 1, 2**32 + 9), (-(2**32) + 100, 9), (150, 2**32 + 3), (0, -(2**32) + 9)]
    starts, ends = integers(bounds, dtype).T
    check_any(form, form.case(len(bounds), starts=starts.clone(), ends=ends.clone()))


@few_and_many
@each("attention", "loss")
def test_queries_with_few_indices_or_none(form, Q):
    case = form.case(Q, topk=160)
    case["indices"][0], case["indices"][1, :-3], case["indices"][2, 3:] = -1, -1, -1
    found = check_dsa(form, case)
    assert not any(found[name][0].any() for name in found.keys() & {"out", "loss", "dq", "dindex_q", "dweights"})
    for name in found.keys() & {"dkv", "dindex_k"}:  # where a -1 would land, were it clamped or counted from the end
        assert all(not found[name][row].any() for row in (0, 159) if row not in case["indices"])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@each(*PAGED, "pooled loss")
def test_indices_and_pages_out_of_bounds_are_missing_keys(form, dtype):
    limits = torch.iinfo(dtype)
    bad = integers([-2, limits.min, limits.max, 2**28 + 1 if dtype == torch.int32 else 2**32 + 1], dtype)
    case = with_index_tensors(form.case(2), lambda x: x.to(dtype))
    for name in case.keys() & {"indices", "block_table"}:
        case[name][:, 2:6] = bad
        case[name][:, 6] = 160 if name == "indices" else 13  # the first that is out of bounds
    if "kv_indices" in case:
        case["kv_indices"][:, 10:14, 1] = bad
    check_any(form, case)


@few_and_many
@each("logits", *PAGED, "attention", "loss", "pooled loss", "ranged loss")
def test_nan_in_keys_that_nobody_names_changes_no_bits(form, Q, deterministic):
    """A cache is allocated and not cleared."""
    clean, poisoned = with_nan_in_unused_keys(form.case(Q))
    assert_same_bits(results(form, poisoned, form.trains), results(form, clean, form.trains))


@few_and_many
@each("logits", "indexer_topk", "attention", "loss")
def test_later_keys_change_no_bits_of_earlier_queries(form, Q):
    """The queries are the last tokens, so the changed keys share tiles with those that the earlier ones see."""
    case, earlier = form.case(Q, N=160), Q // 2
    ends = integers(range(161 - Q, 161))
    if "indices" in case:
        case["indices"] = case["indices"].where(case["indices"] < ends[:, None], -1)
        case["indices"][:, 0] = ends - 1
    if form.op != "indexer_kl_loss":
        case |= {"starts": torch.zeros_like(ends), "ends": ends}
    first = int(ends[earlier - 1])
    changed = with_tensors(case, lambda x: torch.cat([x[:first], -8 * x[first:]]), KEY_INPUTS)
    found, expected = form(**changed), form(**case)
    for name in expected:
        assert torch.equal(found[name][:earlier], expected[name][:earlier]), name
        assert not torch.equal(found[name][earlier:], expected[name][earlier:]), name


@few_and_many
@each("logits", "paged attention", "pooled loss")
def test_a_query_of_nans_shows_and_leaves_the_others_alone(form, Q, deterministic):
    case = form.case(Q)
    clean = results(form, case, form.trains)
    next(iter(case.values()))[1] = torch.nan
    found = results(form, case, form.trains)
    others = [0, *range(2, Q)]
    for name in clean.keys() & {"logits", "out", "lse", "loss", "dq", "dindex_q", "dweights"}:
        assert torch.equal(found[name][others], clean[name][others]), name
    if form.op == "sparse_attention":  # a GPU's relu may turn a NaN into 0
        assert all(found[name].isnan().any() for name in ("out", "dq", "dkv", "dk_rope"))


@pytest.mark.parametrize("size", [2.0**-80, 2.0**80, 0, torch.nan], ids=["tiny", "huge", "zero", "NaN"])
@each_trained_form
def test_deterministic_sums_hold_gradients_of_any_size(form, size):
    case = form.case(2)
    name, y = next(iter(form.oracle(**case).items()))
    upstream = {name: y.bfloat16().float() * size}
    found = guarded_results(form, case, upstream=upstream)
    if size != size:
        assert found["dkv" if name == "out" else "dindex_k"].isnan().any()
    else:
        exact = converted(case, torch.Tensor.double)
        assert_accurate(found, results(form.oracle, exact, upstream=upstream), torch.bfloat16)


def every_other(x):
    return torch.stack([x, x], -1)[..., 0]


@each_fullest_op
def test_strides_change_no_bits(form, deterministic):
    case = form.case(2)
    expected = results(form, case, form.trains)
    layouts = [
        with_index_tensors(converted(case, between_nans), fused_slice),
        with_tensors(case, lambda x: reversed_dimensions(x) if x.ndim > 1 else every_other(x)),
    ]
    for layout in layouts:
        assert_same_bits(results(form, layout, form.trains), expected)


@each("logits", "attention", "loss", gpu=["quantize", "topk", "paged logits", "paged attention"])
def test_misaligned_slices(form):
    """They are read in place, with narrower loads. Threads then divide a sum differently, so last bits may move."""
    check_any(form, with_tensors(form.case(), misaligned))


@each_fullest_op
def test_expanded_inputs(form):
    """As when every query of a sequence has the same pages, or layers share their top-k indices."""
    check_any(form, with_tensors(form.case(2), lambda x: x[:1].expand(x.shape), QUERY_INPUTS))


@each_trained_form
def test_expanded_and_strided_gradients(form, deterministic):
    case = converted(form.case(2), torch.Tensor.requires_grad_)
    leaves = [x for x in case.values() if torch.is_tensor(x) and x.requires_grad]
    y = next(iter(form(**case).values()))

    def gradients(dy):
        return torch.autograd.grad(y, leaves, dy, retain_graph=True, materialize_grads=True)

    for dy in (y.new_ones(()).expand(y.shape), every_other(y.detach()), reversed_dimensions(y.detach())):
        assert all(map(torch.equal, gradients(dy), gradients(dy.contiguous())))


@pytest.mark.kernels_only
@each_form
def test_a_slice_of_a_fused_projection_is_not_copied(form):
    projected = ["x", "logits", "index_q", "index_k", "q", "k", "weights", "kv", "k_rope"]
    check_nothing_is_copied(form, with_tensors(form.case(2), fused_slice, projected))


def test_kv_and_k_rope_as_slices_of_one_cache_give_the_attention_over_the_whole():
    case = ATTENTION.case(value_dim=32)
    kv, k_rope = case["kv"].split([32, 16], 1)
    assert_accurate(ATTENTION(**case | {"kv": kv, "k_rope": k_rope}), ATTENTION.oracle(**case), torch.bfloat16)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_fullest_op
def test_tensors_on_another_gpu_than_the_current(form, deterministic):
    check_another_gpu(form, form.case(), form.trains)


@pytest.mark.kernels_only
@each_fullest_op
def test_every_launch_is_made_on_the_inputs_device(form, monkeypatch):
    """What can be checked of the test above with one device or none."""
    check_device_guards(form, form.case(1), form.trains, monkeypatch)
