"""The hyper-connections' PyTorch reference, which CPU tensors get."""

import logging

import pytest
import torch

from helpers.cases import DTYPES, assert_same_bits, converted, on_cpu, results, reversed_dimensions
from helpers.hc_cases import FORMS, OPS, check_hc, each, each_op, without_options
from helpers.promises import check_fullgraph, check_registration
from helpers.support import gattn

pytestmark = pytest.mark.usefixtures("no_interpreter")


@pytest.mark.parametrize("dtype", DTYPES)
@each(*FORMS)
def test_reference(form, dtype):
    for tokens, n, D in [((2, 3), 4, 80), ((), 2, 7), (0, 8, 3), (9, 7, 1)]:
        check_hc(form, on_cpu(without_options(form.case(tokens, n, D, dtype))))


@each("pre", "pre, no comb", "post_pre", "head")
def test_options_and_16_bit_weights(form):
    options = {"eps": 0.05, "norm_eps": 0.3} | (
        {} if form.op == "hc_head" else {"sinkhorn_iters": 2, "post_scale": 1.5, "post_eps": 0.125}
    )
    check_hc(form, converted(on_cpu(form.case(**options)), torch.Tensor.bfloat16))


@each_op
def test_strides_change_no_bits(form):
    case = on_cpu(form.case((3, 9)))
    assert_same_bits(results(form, converted(case, reversed_dimensions)), results(form, case))


def test_out():
    case = on_cpu(OPS["head"].case(3))
    out = torch.zeros(80, 3, dtype=torch.bfloat16).T
    assert gattn.hc_head(**case, out=out) is out
    assert torch.equal(out, gattn.hc_head(**case))


@each_op
def test_autocast_changes_no_bits(form):
    case = on_cpu(form.case(dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        found = results(form, case)
    assert_same_bits(found, results(form, case))


@each("post_pre", "post, no comb", "head")
def test_registration_and_fullgraph(form):
    """Transposed inputs, since a reference's results would take on their strides unless it is told not to."""
    case = converted(on_cpu(form.case((2, 3))), reversed_dimensions)
    check_registration(form, case, True, backward_ops=form.mixes + form.projects)
    check_fullgraph(form, case, True, "aot_eager")


@each_op
def test_the_logger_names_the_path_once(form, caplog):
    gattn.ops.utils.launch.log_once.cache_clear()
    with caplog.at_level(logging.INFO, "gattn"):
        for _ in range(2):
            form(**on_cpu(form.case()))
    assert caplog.messages == [f"{form.op} runs the PyTorch reference, because the Triton kernels need CUDA tensors"]
