"""The hyper-connection ops and their gradients against the oracle, over sizes, types and options."""

import functools
import random

import pytest
import torch

from helpers import oracle
from helpers.cases import assert_close, assert_same_bits, converted, poisoned_memory, relative_error, results
from helpers.hc_cases import (
    FEW,
    FORMS,
    GATE_BOUND,
    MANY,
    OPS,
    PARAMETERS,
    WITHOUT_COMB,
    check_hc,
    check_training_and_inference,
    each,
    each_form,
    each_op,
    each_projection,
    few_and_many,
    with_tokens,
    without_options,
)
from helpers.promises import step
from helpers.support import DEVICE, gattn, pretend_to_be

# On a GPU, wide enough to go round each pipeline. Like the default, it is aligned but fills no last tile.
WIDE = 1200 if DEVICE == "cuda" else 80


def on_gpu(*values):
    return [pytest.param(value, marks=pytest.mark.gpu) for value in values]


@pytest.mark.kernels_ci
@each(*FORMS)
def test_small_call(form):
    check_training_and_inference(form, without_options(form.case()))


@few_and_many
@pytest.mark.parametrize("n", [2, 3, 8, *on_gpu(4, 5, 6, 7)])
@each_form
def test_stream_counts(form, n, tokens):
    check_training_and_inference(form, form.case(tokens, n, WIDE))


@pytest.mark.parametrize("n", [6, *on_gpu(2, 3, 4, 5, 7, 8)])
@each("pre", on_gpu=["post_pre", "head", "pre, no comb", "post_pre, no comb"])
def test_stream_counts_with_few_splits(form, n):
    """The collapse has a config for few splits. Long batches take it, and so does a D too narrow for more splits."""
    check_hc(form, form.case(MANY if DEVICE == "cuda" else 65, n, D=48), backward=False)


@few_and_many
@pytest.mark.parametrize("n", [4, *on_gpu(6, 8)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
@each_form
def test_types(form, dtype, n, tokens):
    check_hc(form, form.case(tokens, n, WIDE, dtype))


MIXED_TYPES = {
    "all bf16": dict.fromkeys(["x", "y", "post", "comb", *PARAMETERS], torch.bfloat16),
    "all fp16": dict.fromkeys(["x", "y", "post", "comb", *PARAMETERS], torch.float16),
    "fp32 x": {
        "x": torch.float32,
        "post": torch.float16,
        "comb": torch.bfloat16,
        "fn": torch.bfloat16,
        "base": torch.float16,
    },
    "fp32 y": {"y": torch.float32, "comb": torch.float16, "fn": torch.float16, "scale": torch.bfloat16},
    "fp16 x": {"x": torch.float16, "post": torch.bfloat16, "fn": torch.bfloat16, "scale": torch.float16},
}


@pytest.mark.parametrize("types", MIXED_TYPES.values(), ids=MIXED_TYPES)
@each_op
def test_mixed_types(form, types):
    case = form.case(dtype=torch.float32)
    types = {"x": torch.bfloat16, "y": torch.bfloat16} | types
    check_hc(form, case | {name: case[name].to(types[name]) for name in types.keys() & case.keys()})


@pytest.mark.parametrize(
    ("tokens", "n", "D"), [(FEW, 4, 1), (FEW, 5, 50), (2, 2, 1031), pytest.param(MANY, 3, 1031, marks=pytest.mark.gpu)]
)
@each_op
def test_odd_widths(form, tokens, n, D):
    check_hc(form, form.case(tokens, n, D))


@pytest.mark.parametrize("tokens", [(), (1,), (2, 1, 2), *on_gpu((64,), (256,), (257,), (1024,))], ids=str)
@each_op
def test_token_counts_and_leading_dimensions(form, tokens):
    check_hc(form, form.case(tokens))


@each("pre", "post", on_gpu=["post_pre", "head"])
def test_the_fewest_tokens_that_count_as_many(form):
    check_hc(form, form.case(65))


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(("name", "n"), [("post_pre", 4), pytest.param("post_pre, no comb", 3, marks=pytest.mark.gpu)])
def test_the_fused_kernel_for_many_tokens_as_each_card_launches_it(name, n, architecture, monkeypatch):
    if architecture == 90 and DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    pretend_to_be(architecture, monkeypatch)
    monkeypatch.setattr(gattn.ops.hc.mix_project, "CACHED_TOKENS", 64)  # within the interpreter's reach
    check_hc(FORMS[name], FORMS[name].case(MANY if DEVICE == "cuda" else 65, n, WIDE), backward=False)


def each_model_size(widest_marks=()):
    """HY V4's width with its forms, and two widths of the models that have a comb."""
    sizes = [(2816, [*WITHOUT_COMB, "head"], ()), (4096, OPS, ()), (7168, OPS, widest_marks)]
    calls = [pytest.param(FORMS[name], D, id=f"{name}-{D}", marks=marks) for D, names, marks in sizes for name in names]
    return pytest.mark.parametrize(("form", "D"), calls)


@pytest.mark.gpu
@each_model_size()
def test_model_sized_decoding_and_prompts(form, D):
    for tokens in (1, 32, 65, 1000, 1025):
        check_training_and_inference(form, form.case(tokens, D=D))


@pytest.mark.gpu
@each_model_size(widest_marks=pytest.mark.large)
def test_a_model_sized_step_is_right_and_repeats(form, D):
    case = form.case(8203, D=D)
    check_hc(form, case)
    first = step(form, case, backward=True)
    for _ in range(5):
        assert_same_bits(step(form, case, backward=True), first)


@few_and_many
@each_op
def test_gradients_repeat_bit_for_bit(form, tokens):
    case = form.case(tokens)
    assert_same_bits(results(form, case), results(form, case))


@pytest.mark.parametrize(
    ("tokens", "D"),
    [(16, 80), pytest.param(32, 4096, marks=pytest.mark.gpu), pytest.param(MANY, 7168, marks=pytest.mark.gpu)],
)
@each("pre", "post_pre")
def test_every_gate_is_within_1e_3_where_a_bf16_fn_would_not_be(form, tokens, D):
    case = without_options(form.case(tokens, D=D))
    case["scale"] *= 2
    found = form(**case)
    x = found.get("streams", case["x"])
    exact = oracle.hc_pre(x, case["fn"], case["scale"], case["base"])
    rounded = oracle.hc_pre(x, case["fn"].bfloat16(), case["scale"], case["base"])
    for index, name in enumerate(["post", "comb"]):
        assert (found[name] - exact[index]).abs().max() <= GATE_BOUND < (rounded[index] - exact[index]).abs().max()


@pytest.mark.parametrize("D", [1, 80])
def test_the_fused_op_projects_the_streams_as_it_stores_them(D):
    """In the norm, the roundings of a wide token average out. Those of a narrow one don't."""
    form = OPS["post_pre"]
    case = form.case(8, D=D)
    found = form(**case)
    stored, _, _ = oracle.hc_pre(found["streams"], case["fn"], case["scale"], case["base"])
    unrounded = oracle.hc_post_pre(**case)[1]
    assert (found["post"] - stored).abs().max() <= GATE_BOUND
    assert relative_error(found["post"], stored) < relative_error(found["post"], unrounded) / 4


OPTIONS = {
    "one iteration": {"sinkhorn_iters": 1},
    "two iterations": {"sinkhorn_iters": 2},
    "fifty iterations": {"sinkhorn_iters": 50},
    "large eps": {"eps": 0.25},
    "large norm_eps": {"norm_eps": 3},
    "HY V4's post": {"post_scale": 1.5, "post_eps": 0.125},
    "negative post": {"post_scale": -1, "post_eps": -0.5},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@each("pre", on_gpu=["post_pre"])
def test_options(form, options):
    case = form.case(**options)
    case["scale"][2] = 4  # Sinkhorn is then slow to converge, and one iteration more or less shows
    check_hc(form, case)


@each("pre, no comb", "post_pre, no comb", "head")
def test_options_without_a_comb(form):
    case = form.case()
    check_hc(form, case, backward=False)
    post = {} if form.op == "hc_head" else {"post_scale": 1.5, "post_eps": 0.125}
    check_training_and_inference(form, case | {"eps": 0.25, "norm_eps": 3} | post)


@few_and_many
@each_projection
def test_no_eps_at_all(form, tokens):
    """The lanes that pad 3 streams to 4, and a tile to its size, then divide 0 by 0."""
    check_hc(form, form.case(tokens, 3, WIDE, eps=0, norm_eps=0))


@pytest.mark.parametrize(
    ("name", "used"),
    [("pre", used) for used in ("post", "comb", "collapsed")] + [("post_pre", used) for used in ("streams", "comb")],
)
def test_gradient_of_one_result_alone(name, used):
    check_hc(OPS[name], OPS[name].case(), used=[used])


@each_op
def test_frozen_inputs(form):
    case = form.case()
    everything = results(form, case)
    for trained in ({"y", "x"}, {"post", "fn"}, {"comb", "scale", "base"}):
        found = results(functools.partial(form, **case), {name: case[name] for name in trained & case.keys()})
        assert_same_bits(found, {name: everything[name] for name in found})


def strided_outs(shape):
    """Views of that shape [2, 3, D], each with the buffer that it lies in."""
    for size, view in [
        ((2, 3, shape[-1]), lambda buffer: buffer),
        ((4, 3, shape[-1]), lambda buffer: buffer[1:3]),
        ((2, 5, shape[-1] + 3), lambda buffer: buffer[:, 1:4, 1:-2]),
        ((2 * shape[-1], 3, 2), lambda buffer: buffer[::2].permute(2, 1, 0)),
    ]:
        buffer = torch.full(size, torch.nan, dtype=torch.bfloat16, device=DEVICE)
        yield view(buffer), buffer


def test_the_head_writes_all_of_out_and_nothing_around_it():
    case = OPS["head"].case((2, 3))
    expected = gattn.hc_head(**case)
    for out, buffer in strided_outs(expected.shape):
        with poisoned_memory():
            assert gattn.hc_head(**case, out=out) is out
        assert torch.equal(out, expected)
        assert buffer.isfinite().sum() == out.numel()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_head_takes_out_beside_parameters_when_no_gradient_is_tracked(mode):
    case = OPS["head"].case()
    expected = gattn.hc_head(**case)
    with mode():
        out = gattn.hc_head(**converted(case, torch.nn.Parameter), out=torch.zeros_like(expected))
    assert torch.equal(out, expected)


def test_the_head_can_write_over_a_stream_that_it_reads():
    case = OPS["head"].case()
    expected = gattn.hc_head(**case)
    assert torch.equal(gattn.hc_head(**case, out=case["x"][:, 1]), expected)


def test_the_head_can_write_over_its_own_parameters():
    case = OPS["head"].case(dtype=torch.float32)
    expected = gattn.hc_head(**case)
    out = torch.empty_like(expected)
    base, scale = out[-1, :4].copy_(case["base"]), out[-1, 4:5].copy_(case["scale"])
    assert torch.equal(gattn.hc_head(**case | {"base": base, "scale": scale}, out=out), expected)


@few_and_many
@each_op
def test_shuffled_tokens_keep_their_bits(form, tokens):
    case, order = form.case(tokens), random.Random(1).sample(range(tokens), tokens)
    shuffled = results(form, with_tokens(case, lambda x: x[order]), backward=False)
    assert_same_bits(shuffled, converted(results(form, case, backward=False), lambda x: x[order]))


@pytest.mark.parametrize("seed", range(2))
def test_comb_converges_to_doubly_stochastic_and_keeps_the_sum_of_the_streams(seed):
    case = OPS["pre"].case(D=WIDE, dtype=torch.float32, seed=seed, sinkhorn_iters=100)
    post, comb, y = gattn.hc_pre(**case | {"scale": case["scale"] / 2})
    assert (comb > 0).all()
    for axis in (-1, -2):
        assert (comb.sum(axis) - 1).abs().max() < 1e-4
    mixed = gattn.hc_post(y, case["x"], torch.zeros_like(post), comb)
    assert_close(mixed.sum(1), case["x"].sum(1), 2e-3)


@pytest.mark.parametrize("seed", range(2))
def test_the_gates_ignore_the_size_of_the_streams(seed):
    case, factor = OPS["pre"].case(seed=seed, norm_eps=0), 2.0 ** random.Random(seed).randrange(-20, 20)
    post, comb, collapsed = gattn.hc_pre(**case | {"x": case["x"] * factor})
    for actual, expected in zip((post, comb, collapsed / factor), gattn.hc_pre(**case), strict=True):
        assert_close(actual, expected, GATE_BOUND)
