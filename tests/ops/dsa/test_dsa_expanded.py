"""The dense kernels of MLA's expanded form, and the warm-up's loss on them."""

import pytest
import torch

from helpers import promises
from helpers.cases import (
    DTYPES,
    assert_all_close,
    assert_close,
    assert_same_bits,
    between_nans,
    check,
    converted,
    guarded_results,
    misaligned,
    results,
    reversed_dimensions,
    with_tensors,
)
from helpers.dsa_cases import float_atomics, on_gpu
from helpers.expanded_cases import (
    WIDTHS,
    dsa,
    exact_attention,
    exact_warm_up_loss,
    expanded_attention,
    expanded_case,
    warm_up_case,
    warm_up_loss,
)

pytestmark = pytest.mark.usefixtures("each_path")

indices_and_ranges = pytest.mark.parametrize("topk", [12, None], ids=["indices", "ranges"])


def check_attention(case):
    return check(expanded_attention, exact_attention, case)


def check_warm_up(case, backward=True):
    with float_atomics():
        found = guarded_results(warm_up_loss, case, backward)
    expected = results(exact_warm_up_loss, converted(case, torch.Tensor.double), backward)
    assert found["loss"].dtype == torch.float32
    assert_all_close(found, expected, case["index_q"].dtype)
    return found


@indices_and_ranges
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_types(dtype, topk):
    check_attention(expanded_case(dtype=dtype, topk=topk, sink=True))


@pytest.mark.parametrize("name", WIDTHS)
def test_every_models_widths(name):
    check_attention(expanded_case(B=1, S=9, N=9, widths=WIDTHS[name]))


@pytest.mark.gpu
@pytest.mark.parametrize("topk", [512, None], ids=["indices", "ranges"])
@pytest.mark.parametrize("name", WIDTHS)
def test_many_tiles_at_every_models_widths(name, topk):
    case = expanded_case(B=3, S=2100, N=2333, H=5, widths=WIDTHS[name], topk=topk, sink=name == "glm_moe_dsa")
    assert_same_bits(check_attention(case), results(expanded_attention, case))


@indices_and_ranges
@pytest.mark.parametrize(("S", "N"), [(1, 2), (128, 128), (129, 290)])
def test_lengths_around_a_tile(S, N, topk):
    check_attention(expanded_case(S=S, N=N, H=1, topk=topk))


def test_indices_in_any_order_and_outside_the_keys():
    case = expanded_case()
    indices = case["indices"].long().flip(2)
    expected = check_attention(case)
    for outside in (45, 2**32 + 1, -(2**40)):
        assert_same_bits(
            results(expanded_attention, case | {"indices": indices.where(indices >= 0, outside)}), expected
        )


@indices_and_ranges
def test_a_query_with_no_key_gives_zeros(topk):
    found = check_attention(expanded_case(topk=topk, N=40))
    assert not found["out"][:, 7].any() and not found["dq"][:, 7].any() and found["out"][:, 8].all()


@pytest.mark.parametrize("value", [-torch.inf, torch.inf])
def test_infinite_sinks(value):
    case = expanded_case()
    found = results(expanded_attention, case | {"sink": torch.full((2,), value, device=case["q"].device)})
    assert not found.pop("dsink").any()
    expected = results(exact_attention, converted(case, torch.Tensor.double))
    assert_all_close(found, converted(expected, lambda x: x * (value < 0)), torch.bfloat16)


@pytest.mark.kernels_only
@pytest.mark.parametrize("layout", [misaligned, reversed_dimensions, between_nans])
def test_any_strides(layout):
    case = expanded_case(sink=True)
    check_attention(with_tensors(converted(case, layout), reversed_dimensions, ["indices"]))


@indices_and_ranges
def test_later_tokens_leave_earlier_outputs_their_bits(topk):
    case, other = expanded_case(N=40, topk=topk), expanded_case(N=40, topk=topk, seed=1)
    mixed = {name: torch.cat([case[name][:, :21], 50 * other[name][:, 21:]], 1) for name in ("q", "kv", "k_rope")}
    first, second = (results(expanded_attention, each, False)["out"][:, :21] for each in (case, case | mixed))
    assert torch.equal(first, second)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_warm_ups_types(dtype):
    check_warm_up(warm_up_case(dtype=dtype))


@pytest.mark.parametrize(
    "options",
    [{"group": 2}, {"index_heads": 130, "S": 5, "B": 1}, {"index_width": 20, "widths": WIDTHS["odd"]}, {"group": 64}],
    ids=["pools", "many heads", "odd widths", "no keys"],
)
def test_the_warm_ups_sizes(options):
    check_warm_up(warm_up_case(**options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "index_heads", "index_width", "group"),
    [
        ("deepseek_v32", 64, 128, 1),
        ("glm_moe_dsa", 32, 128, 1),
        ("glm5_next", 32, 128, 4),
        ("axk2", 16, 128, 1),
        ("mistral_large4", 16, 256, 1),
    ],
)
def test_the_warm_up_at_a_models_sizes(name, index_heads, index_width, group, monkeypatch):
    monkeypatch.setattr(dsa.loss.warm_up, "SLAB_BYTES", 2**23)
    check_warm_up(warm_up_case(2, 1300, 1411, index_heads, index_width, group, H=7, widths=WIDTHS[name]))


def test_the_warm_up_in_slabs_with_no_tensor_of_queries_by_keys(monkeypatch):
    """The op's body is called directly, since a mode does not see into an op."""
    monkeypatch.setattr(dsa.loss.warm_up, "SLAB_BYTES", 16 * 8 * 45)
    check_warm_up(warm_up_case(B=1))
    monkeypatch.setattr(dsa.loss.warm_up, "SLAB_BYTES", 2**19)
    case = warm_up_case(B=1, S=600, N=600, index_heads=1, H=1)
    with promises.LargestTensor() as largest:
        dsa.loss.warm_up.warm_up_op.run([dsa.loss.warm_up.WarmUp(**case, with_gradients=False)], [case["q"]])
    assert 600 <= largest.elements < 600 * 600


def test_the_warm_up_repeats_its_bits_in_deterministic_mode():
    case = warm_up_case(B=1, S=70, N=70)
    assert_same_bits(guarded_results(warm_up_loss, case), guarded_results(warm_up_loss, case))


def test_loss_scaling_reaches_the_warm_ups_fp16_gradients():
    case = warm_up_case(B=1, dtype=torch.float16)
    case["weights"] *= 1e-5

    def scaled(function):
        return lambda **inputs: {"loss": function(**inputs)["loss"] * 2**14}

    found, expected = (
        results(scaled(warm_up_loss), case),
        results(scaled(exact_warm_up_loss), converted(case, torch.Tensor.double)),
    )
    assert_close(found["dindex_q"], expected["dindex_q"], 1e-2)


def test_the_warm_up_without_gradients():
    check_warm_up(warm_up_case(), backward=False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(
    "promise",
    [promises.check_fullgraph, promises.check_autocast, on_gpu(promises.check_no_host_sync)],
    ids=lambda promise: promise.__name__,
)
def test_promises(promise):
    promise(expanded_attention, expanded_case(B=1, S=9, N=9, sink=True), True)
    promise(warm_up_loss, warm_up_case(B=1, S=9, N=9), True)


@pytest.mark.gpu
def test_a_graph_replays_with_other_indices():
    promises.check_replay(expanded_attention, lambda seed: expanded_case(S=300, N=300, seed=seed), True)


@pytest.mark.large
def test_offsets_past_32_bits():
    """The last row of the batch equals a run on it alone."""
    small = expanded_case(B=1, S=1024, N=1024, H=128, widths=WIDTHS["deepseek_v32"], topk=64)
    large = with_tensors(small, lambda x: torch.cat([x.new_zeros(1, *x.shape[1:]).expand(87, *x.shape[1:]), x]))
    found, expected = (promises.step(expanded_attention, case, True) for case in (large, small))
    assert large["q"].numel() > 2**31
    assert_all_close(
        {str(n): x[-1:] for n, x in found.items()}, {str(n): x for n, x in expected.items()}, torch.float32
    )
