"""The indexer's logits, its fp8 inputs, and its top-k indices in bounded memory."""

import pytest
import torch

from helpers import oracle
from helpers.cases import DTYPES, assert_close, converted, exact_in_every_type, guarded_results, sampler
from helpers.dsa_cases import (
    FEW,
    FP8,
    INDEXER_TOPK,
    LOGITS,
    MANY,
    QUANTIZE,
    check_any,
    check_dsa,
    check_indexer_topk,
    check_quantized,
    few_and_many,
    integers,
    on_gpu,
)
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", [*DTYPES, FP8], ids=str)
@few_and_many
def test_types(Q, dtype):
    check_dsa(LOGITS, LOGITS.case(Q, N=300, dtype=dtype))


@pytest.mark.parametrize(("H", "dtype"), [(3, torch.bfloat16), (32, FP8)], ids=str)
def test_groups_of_queries_with_unlike_ranges(H, dtype):
    case = LOGITS.case(MANY, N=300, H=H, dtype=dtype)
    case["ends"][::3] //= 4
    case["starts"][1::5] += 200
    case["ends"][16:48] = 0
    check_dsa(LOGITS, case)


def test_neighbours_with_caches_of_their_own():
    """A decode step on a cache [B, L] viewed as [B · L]: most tiles between a group's ranges are nobody's."""
    starts = integers(range(MANY)) % 8 * 200
    check_indexer_topk(INDEXER_TOPK.case(MANY, N=1600, dtype=FP8, starts=starts, ends=starts + 9, topk=4))


@pytest.mark.gpu
def test_a_nan_in_an_fp8_key_shows_in_its_logits_alone():
    """The interpreter reads that NaN as 480."""
    case = LOGITS.case(dtype=FP8)
    case["k"][80] = torch.nan
    assert torch.equal(gattn.indexer_logits(**case).isnan(), (integers(range(160)) == 80).expand(FEW, -1))


@pytest.mark.parametrize(("H", "D"), [(1, 1), (5, 72), (65, 17), (300, 8), (2, 256)])
@few_and_many
def test_any_head_count_and_width(Q, H, D):
    check_dsa(LOGITS, LOGITS.case(Q, N=70, H=H, D=D))


@pytest.mark.parametrize("D", [7, on_gpu(256)])
def test_fp8_of_any_width(D):
    check_dsa(LOGITS, LOGITS.case(H=3, D=D, dtype=FP8))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("H", [64, 32, 16])
def test_the_models_indexers(H, dtype):
    sizes = {"H": H, "D": 128, "dtype": dtype, "topk": 2048}
    ends = torch.arange(5000 - 300, 5000, dtype=torch.int32, device=DEVICE) + 1
    check_indexer_topk(INDEXER_TOPK.case(300, N=5000, starts=torch.zeros_like(ends), ends=ends, **sizes))
    check_indexer_topk(INDEXER_TOPK.case(2, N=131072, page=64, **sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("Q", [FEW, MANY])
def test_the_widest_fp32_indexer(Q):
    check_dsa(LOGITS, LOGITS.case(Q, N=1000, H=128, D=256, dtype=torch.float32))


@pytest.mark.parametrize(
    ("q", "k", "weights"),
    [
        (torch.bfloat16, FP8, torch.bfloat16),
        (FP8, torch.float16, torch.float32),
        (torch.float16, torch.float32, torch.float16),
    ],
    ids=str,
)
def test_mixed_types_with_key_scales(q, k, weights):
    case = LOGITS.case(dtype=FP8)
    case["k_scale"][::3] *= -1  # so that it can't be moved inside the relu
    check_dsa(LOGITS, case | {"q": case["q"].to(q), "k": case["k"].to(k), "weights": case["weights"].to(weights)})


def test_sums_are_fp32():
    """The products are past fp16's range, and two heads cancel to a part in a thousand."""
    case = LOGITS.case(dtype=torch.float16)
    case["q"] = (100 * case["q"][:, :1]).repeat(1, 16, 1)
    case["k"] *= 1000
    case["weights"][:] = torch.tensor([1.0, -0.999] * 8)
    check_dsa(LOGITS, case)


@pytest.mark.parametrize(("page", "dtype"), [(1, FP8), (5, torch.bfloat16), (256, FP8)], ids=str)
def test_any_page_size(page, dtype):
    check_indexer_topk(INDEXER_TOPK.case(N=512 // page * page, page=page, dtype=dtype))


@few_and_many
def test_an_expanded_table_gives_the_logits_of_the_flat_cache(Q):
    case = LOGITS.case(Q, dtype=FP8, page=16)
    table = case.pop("block_table")[0]
    paged = gattn.indexer_logits(**case, block_table=table.expand(Q, -1))
    flat = converted({name: case[name] for name in ("k", "k_scale")}, lambda x: x.float()[table].flatten(0, 1).to(x))
    assert_close(paged.nan_to_num(neginf=0), gattn.indexer_logits(**case | flat).nan_to_num(neginf=0), 1e-5)


@pytest.mark.parametrize(
    ("Q", "rows", "options"),
    [(5, 2, {}), (3, 0, {"page": 16, "dtype": FP8}), on_gpu(1000, 300, {}), on_gpu(300, 100, {})],
    ids=["ragged", "a row is over the budget", "many", "many in slabs of few"],
)
def test_slabs_change_no_index(Q, rows, options, monkeypatch):
    monkeypatch.setattr(gattn.ops.dsa.indexer.api, "SLAB_BYTES", rows * 160 * 4 + 1)
    check_indexer_topk(INDEXER_TOPK.case(Q, **options))


@few_and_many
def test_topk_from_long_rows_with_short_ranges_among_them(Q):
    """Scores outside a range need not be written, so this would select from poisoned memory if it read them."""
    case = INDEXER_TOPK.case(Q, N=1500)
    case["ends"][0] = case["starts"][0] + 5
    case["starts"][1] = 1400
    check_indexer_topk(case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_scores_that_all_tie_at_zero_give_the_first_keys(dtype):
    case = INDEXER_TOPK.case(dtype=dtype)
    case["q"], case["k"] = case["q"].float().abs().to(dtype), (-case["k"].float().abs()).to(dtype)
    assert torch.equal(check_indexer_topk(case)["indices"], case["starts"][:, None] + integers(range(48)))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_quantize(dtype):
    check_any(QUANTIZE, QUANTIZE.case(dtype=dtype))


@pytest.mark.parametrize("shape", [(7,), (3, 1), (2, 1, 3, 128), (2, 9001), (2, 0, 32), on_gpu((70001, 128))], ids=str)
def test_quantize_any_shape(shape):
    check_any(QUANTIZE, {"x": sampler(0)(*shape).bfloat16()})


def test_quantize_rows_of_any_size():
    sizes = torch.tensor([0, 1e-37, 1e-20, 1, 1e20, 5e37], device=DEVICE)
    x = sampler(0)(6, 32) * sizes[:, None]
    x = x.where(x.abs() >= 2**-126, 0)  # a GPU may flush what is smaller
    check_quantized(x, **guarded_results(QUANTIZE, {"x": x}, backward=False))


def test_quantize_keeps_every_fp8_value():
    every = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(FP8).float().nan_to_num(0)
    values, scale = gattn.quantize_fp8(exact_in_every_type(every * 4))
    assert torch.equal(values.float(), every) and scale.item() == pytest.approx(4, rel=1e-6)


def test_quantized_inputs_give_nearly_the_same_logits():
    """A query's scale goes into its weights. Rounding to e4m3's 3 bits costs each factor up to 2^-4."""
    case = LOGITS.case(starts=integers([0] * FEW), ends=integers([160] * FEW))
    (q, q_scale), (k, k_scale) = gattn.quantize_fp8(case["q"]), gattn.quantize_fp8(case["k"])
    found = check_dsa(LOGITS, case | {"q": q, "k": k, "weights": case["weights"] * q_scale, "k_scale": k_scale})
    assert_close(found["logits"], oracle.indexer_logits(**case), 2**-4)
