"""Sparse attention on FlashMLA's fp8 caches."""

import pytest
import torch

from helpers.cases import assert_same_bits, guarded_results, on_cpu, results
from helpers.dsa_cases import FEW, FP8_ATTENTION, MANY, assert_accurate, check_on_fp8_cache, exact_on_fp8_cache, on_gpu
from helpers.promises import check_fullgraph
from helpers.support import DEVICE, gattn

both_layouts = pytest.mark.parametrize("D", [576, 512], ids=["V3.2", "V4"])


def small_case(**options):
    return FP8_ATTENTION.case(2, **options)


@both_layouts
@pytest.mark.parametrize(
    "options", [{}, {"paged": True, "page": 16, "window": 20, "sink": True}], ids=["flat", "paged"]
)
def test_against_the_oracle(D, options):
    check_on_fp8_cache(small_case(D=D, **options))


@pytest.mark.gpu
@both_layouts
@pytest.mark.parametrize("H", [16, 24, 128])
@pytest.mark.parametrize("paged", [False, True])
def test_at_a_models_sizes(D, H, paged):
    for Q in (1, FEW, MANY):
        check_on_fp8_cache(FP8_ATTENTION.case(Q, N=2560, topk=2048, H=H, D=D, paged=paged))


@both_layouts
@pytest.mark.parametrize("change", [{"value_dim": 500}, on_gpu({"value_dim": None})], ids=str)
def test_other_values_and_queries_in_fp16(D, change):
    check_on_fp8_cache(small_case(D=D, dtype=torch.float16) | change)


@both_layouts
def test_padded_blocks_and_the_key_heads_dimension_are_read_in_place(D):
    case = small_case(D=D)
    expected, cache = check_on_fp8_cache(case), case["kv"]
    padded = torch.nn.functional.pad(cache.flatten(1), (0, 576), value=255)[:, :-576].unflatten(1, cache.shape[1:])
    assert gattn.ops.dsa.common.fp8_cache.views_of(padded).quantized.data_ptr() == padded.data_ptr()
    assert_same_bits(results(FP8_ATTENTION, case | {"kv": padded[:, :, None]}, backward=False), expected)


@both_layouts
def test_a_cache_at_an_odd_address(D):
    case = small_case(D=D)
    shifted = torch.cat([case["kv"].new_zeros(1), case["kv"].flatten()])[1:].view(case["kv"].shape)
    assert_same_bits(results(FP8_ATTENTION, case | {"kv": shifted}, backward=False), check_on_fp8_cache(case))


def test_a_cache_with_no_pages():
    case = small_case()
    assert_same_bits(
        results(FP8_ATTENTION, case | {"kv": case["kv"].flatten(0, 1)}, backward=False), check_on_fp8_cache(case)
    )


@both_layouts
def test_unused_pages_may_hold_anything(D):
    case = small_case(D=D)
    case["indices"] = case["indices"].where(case["indices"] // 64 == 1, -1)
    expected = check_on_fp8_cache(case)
    case["kv"][0::2] = 255  # NaN in every type
    assert_same_bits(results(FP8_ATTENTION, case, backward=False), expected)


@both_layouts
def test_an_empty_cache(D):
    case = small_case(D=D)
    found = guarded_results(FP8_ATTENTION, case | {"kv": case["kv"][:0]}, backward=False)
    assert not found["out"].any() and found["lse"].isneginf().all()


@both_layouts
@pytest.mark.parametrize("paged", [False, True])
def test_the_reference(D, paged):
    case = on_cpu(small_case(D=D, paged=paged))
    arguments = dict.fromkeys(gattn.ops.dsa.common.arguments.Attention._fields) | case | {"scale": D**-0.5}
    del arguments["return_lse"]
    found = FP8_ATTENTION.named(
        gattn.ops.dsa.attention.api.run_reference(gattn.ops.dsa.common.arguments.Attention(**arguments))
    )
    assert_accurate(found, exact_on_fp8_cache(case), torch.bfloat16)


def test_it_compiles_whole():
    check_fullgraph(FP8_ATTENTION, small_case(), False, "aot_eager")


def test_there_is_no_backward():
    with pytest.raises(RuntimeError, match="no backward with a uint8 kv"):
        results(FP8_ATTENTION, small_case())


@pytest.mark.parametrize(
    ("D", "shape", "others", "message"),
    [
        (48, (3, 64, 656), [], "D must be 576 or 512 with a uint8 kv.* got 48"),
        (576, (3, 64, 584), [], r"must have shape \[N, 656\], \[blocks, page, 656\] or .* got \[3, 64, 584\]"),
        (576, (3, 64, 2, 656), [], r"got \[3, 64, 2, 656\]"),
        (576, (3, 0, 656), [], "page size must be from 1"),
        (576, (192, 656), ["block_table"], r"must have shape \[blocks, page, 656\]"),
        (512, (192, 584), [], r"must have shape \[blocks, page, 584\]"),
        (576, (3, 64, 656), ["k_rope"], "k_rope must be None"),
    ],
)
def test_bad_input(D, shape, others, message):
    indices = torch.zeros(2, 3, dtype=torch.int32, device=DEVICE)
    q, kv = indices.new_zeros(2, 4, D, dtype=torch.float16), indices.new_zeros(shape, dtype=torch.uint8)
    with pytest.raises(ValueError, match=message):
        gattn.sparse_attention(q, kv, indices, **dict.fromkeys(others, indices))
