"""Kinds of input that have broken other libraries' hyper-connections. Graphs have their own file."""

import functools

import pytest
import torch

from helpers.cases import (
    assert_close,
    assert_same_bits,
    at_the_end,
    between_nans,
    converted,
    fused_slice,
    misaligned,
    named_outputs,
    results,
    reversed_dimensions,
    sampler,
)
from helpers.hc_cases import (
    FEW,
    OPS,
    PARAMETER_GRADIENTS,
    check_hc,
    each,
    each_form,
    each_op,
    each_projection,
    few_and_many,
    promised_bound,
    upstream_gradients,
    with_tokens,
)
from helpers.promises import check_another_gpu, check_device_guards, check_nothing_is_copied, step
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")


@each("post", "post_pre")
def test_stream_i_goes_to_stream_j_by_comb_i_j(form):
    case = form.case()
    case["comb"][:] = torch.eye(4, device=DEVICE).roll(1, 1)  # comb[i, i + 1] = 1
    case["post"][:] = 0
    assert torch.equal(form(**case)["streams"], case["x"].roll(1, 1))


@each_projection
def test_saturated_logits_among_ordinary_ones(form):
    case = form.case()
    case["base"][1::5], case["base"][2::7] = 200, -1e4
    check_hc(form, case)


@each_projection
def test_every_logit_saturated(form):
    """The true gradients of the logits are then below fp32's range, and have no relative accuracy."""
    case = form.case()
    case["scale"] *= 1e6
    check_hc(form, case, backward=False)
    assert all(x.isfinite().all() for x in results(form, case).values())


@pytest.mark.parametrize("factor", [0, -1])
@each_projection
def test_scales_that_are_not_positive(form, factor):
    case = form.case()
    check_hc(form, case | {"scale": case["scale"] * factor})


@each_op
def test_tokens_of_zeros(form):
    case = form.case()
    for name in case.keys() & {"x", "y"}:
        case[name][::2] = 0
    found = check_hc(form, case)
    assert not any(found[name][::2].any() for name in found.keys() & {"streams", "collapsed"})


@pytest.mark.parametrize(
    ("dtype", "size", "norm_eps"),
    [
        (torch.bfloat16, 1e10, 1e-6),
        (torch.bfloat16, 1e-10, 0),
        (torch.bfloat16, 1e-4, 1e-6),
        (torch.float16, 500, 1e-6),
    ],
    ids=["beyond fp16", "below fp16", "below norm_eps", "squares beyond fp16"],
)
@few_and_many
@each_projection
def test_streams_far_from_unit_size(form, tokens, dtype, size, norm_eps):
    case = form.case(tokens, dtype=dtype, norm_eps=norm_eps)
    check_hc(form, case | {name: case[name] * size for name in case.keys() & {"x", "y"}})


@pytest.mark.parametrize("size", [1e-6, 1e6])
@few_and_many
@each("pre", "post_pre")
def test_an_fn_outside_fp16_beside_fp16_streams(form, tokens, size):
    case = form.case(tokens, dtype=torch.float16)
    check_hc(form, case | {"fn": case["fn"] * size, "scale": case["scale"] / size})


@few_and_many
@each_op
def test_tokens_that_are_not_finite_leave_the_others_alone(form, tokens):
    case = form.case(tokens)
    clean = results(form, case)
    case["x"][0, 2, -1], case["x"][2, 0, 0] = torch.nan, torch.inf
    found = results(form, case)
    others = [1, *range(3, tokens)]
    for name in clean.keys() - PARAMETER_GRADIENTS:
        assert torch.equal(found[name][others], clean[name][others]), name
        if not name.startswith("d"):
            assert found[name][0].isnan().any(), name


def test_tokens_whose_squares_overflow_get_the_gates_of_base():
    case = OPS["pre"].case()
    post, comb, collapsed = gattn.hc_pre(**case | {"x": case["x"] * 1e25})
    expected = gattn.hc_pre(**case | {"x": torch.zeros_like(case["x"])})
    assert torch.equal(post, expected[0]) and torch.equal(comb, expected[1])
    assert collapsed.isfinite().all()


@pytest.mark.parametrize("tokens", [(0,), (2, 0)], ids=str)
@each_form
def test_no_tokens_at_all(form, tokens):
    check_hc(form, form.case(tokens))


def batch_innermost(x):
    """Rows stay dense, but the leading dimensions can't be viewed as one."""
    return x.transpose(0, 1).contiguous().transpose(0, 1) if x.ndim > 2 else x


@pytest.mark.parametrize("tokens", [(2, 2), pytest.param((3, 367), marks=pytest.mark.gpu)], ids=["few", "many"])
@each_op
def test_strides_change_no_bits(form, tokens):
    case = form.case(tokens)
    expected = results(form, case)
    for relayout in (between_nans, reversed_dimensions, batch_innermost):
        assert_same_bits(results(form, converted(case, relayout)), expected)


@few_and_many
@each_op
def test_misaligned_slices(form, tokens):
    """They are read in place, with narrower loads. Threads then divide a sum differently, so last bits may move."""
    check_hc(form, converted(form.case(tokens), misaligned))


@each_op
def test_expanded_inputs(form):
    """As in a model's first layer, where every stream is the embedding."""
    case = with_tokens(form.case(), lambda x: x[:1].expand(x.shape))
    case["x"] = form.case()["x"][:, :1].expand(-1, 4, -1)
    assert_same_bits(results(form, case), results(form, converted(case, torch.Tensor.contiguous)))


GRADIENT_LAYOUTS = {
    "of a sum": lambda dy: dy.flatten()[0].expand(dy.shape),
    "of a mean over streams": lambda dy: dy[:, :1].expand(dy.shape),
    "transposed": reversed_dimensions,
}


@each(*OPS, "post, no comb")
def test_expanded_and_strided_gradients(form):
    case = converted(form.case(), torch.Tensor.requires_grad_)
    leaves = [x for x in case.values() if torch.is_tensor(x)]
    outputs = [y for y in form(**case).values() if y is not None]
    for name, relayout in GRADIENT_LAYOUTS.items():
        strided = [relayout(y.detach()) for y in outputs]
        found = torch.autograd.grad(outputs, leaves, strided, retain_graph=True)
        expected = torch.autograd.grad(outputs, leaves, [dy.contiguous() for dy in strided], retain_graph=True)
        assert all(map(torch.equal, found, expected)), name


@pytest.mark.kernels_only
@each_op
def test_a_slice_of_a_fused_projection_is_not_copied(form):
    case = form.case((2, 2))
    check_nothing_is_copied(form, case | {name: fused_slice(case[name]) for name in case.keys() & {"x", "y"}})


@pytest.mark.gpu
@each_op
def test_more_than_65535_tokens(form):
    check_hc(form, form.case(70001))


def check_ending(form, tokens, n, D):
    """Random tokens after a long run of zeros, which add nothing to any gradient, must give their own results."""
    tail = form.case(69, n, D)
    upstream = upstream_gradients(form, tail, sampler(99))
    exact = converted(tail, torch.Tensor.double)
    expected = results(functools.partial(form.oracle, torch.bfloat16), exact, upstream=upstream)

    def ending_in(x):
        return at_the_end(x[None], 1, tokens)[0]

    whole = converted(with_tokens(tail, ending_in), lambda x: x.detach().requires_grad_())
    outputs = named_outputs(form(**whole))
    leaves = {f"d{name}": x for name, x in whole.items() if torch.is_tensor(x)}
    d_outputs = [ending_in(upstream[name].to(y)) for name, y in outputs.items()]
    found = outputs | dict(
        zip(leaves, torch.autograd.grad([*outputs.values()], [*leaves.values()], d_outputs), strict=True)
    )
    assert found.keys() == expected.keys()
    for name, x in converted(found, torch.Tensor.detach).items():
        assert_close(
            x if name in PARAMETER_GRADIENTS else x[-69:], expected[name], promised_bound(name, x, torch.bfloat16), name
        )
        if name not in ("post", "comb", *PARAMETER_GRADIENTS):
            assert not x[:-69].any(), name


@pytest.mark.gpu
@each("pre, no comb", "post_pre, no comb")
def test_more_than_65535_tiles_of_tokens(form):
    check_ending(form, 256 * 65536 + 5, n=2, D=1)


@pytest.mark.large
@each_op
def test_streams_past_32_bit_offsets(form):
    check_ending(form, 2**31 // (4 * 4096) + 100, n=4, D=4096)


@pytest.mark.large
@each("pre, no comb", "post, no comb")
def test_one_stream_past_32_bit_offsets(form):
    """So that y, collapsed and their gradients are past them too."""
    check_ending(form, 2**31 // 1200 + 100, n=2, D=1200)


@pytest.mark.large
@each_op
def test_strides_past_32_bits(form):
    """Few tokens, with the streams outermost in a large buffer."""
    case = form.case()
    spread = case["x"].new_empty(4, 2**30)[:, : FEW * 80].view(4, FEW, 80).transpose(0, 1).copy_(case["x"])
    assert_same_bits(step(form, case | {"x": spread}, backward=True), step(form, case, backward=True))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_op
def test_tensors_on_another_gpu_than_the_current(form):
    check_another_gpu(form, form.case(), backward=True)


@pytest.mark.kernels_only
@each_op
def test_every_launch_is_made_on_the_inputs_device(form, monkeypatch):
    """What can be checked of the test above with one device or none."""
    check_device_guards(form, form.case(1), True, monkeypatch)
