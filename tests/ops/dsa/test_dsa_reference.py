"""DSA's PyTorch reference, which CPU tensors get."""

import logging

import pytest
import torch

from helpers.cases import DTYPES, assert_same_bits, on_cpu, results, reversed_dimensions, with_tensors
from helpers.dsa_cases import (
    FORMS,
    TOPK,
    check_any,
    check_topk,
    each,
    each_form,
    each_fullest_op,
    each_op,
    with_index_tensors,
    with_nan_in_unused_keys,
)
from helpers.dsa_scores import SCORES
from helpers.promises import check_fullgraph, check_registration
from helpers.support import gattn

pytestmark = pytest.mark.usefixtures("no_interpreter")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_form
def test_reference(form, dtype):
    for Q in (0, 1, 9):
        check_any(form, on_cpu(form.case(Q, dtype=dtype)))


@each(*[name for name in FORMS if name != "quantize"])
def test_no_keys_or_no_indices(form):
    check_any(form, on_cpu(form.case(N=0)))
    if form.op != "indexer_logits":
        check_any(form, on_cpu(form.case(topk=0)))


@each_form
def test_indices_ranges_and_pages_out_of_bounds(form):
    def spoiled(x):
        x = x.long()
        x[0], x[1] = -1, 2**32 + 1
        x.view(-1)[3::7] *= -1
        x.view(-1)[4::11] += 200
        return x

    check_any(form, with_index_tensors(on_cpu(form.case(9)), spoiled))


@each("logits", "paged logits", "attention", "paged attention", "loss", "pooled loss", "ranged loss")
def test_nan_in_keys_that_nobody_names_changes_no_bits(form):
    clean, poisoned = with_nan_in_unused_keys(form.case())
    assert_same_bits(results(form, on_cpu(poisoned), form.trains), results(form, on_cpu(clean), form.trains))


@each("attention", "loss")
def test_a_scale_and_keys_named_twice(form):
    case = on_cpu(form.case(scale=0.21))
    case["indices"][:, ::3] = 5
    check_any(form, case)


def test_a_range_alone_and_a_sink_of_minus_infinity():
    case = on_cpu(FORMS["paged attention"].case(indices=None, value_dim=40))
    case["sink"][0], case["ends"][0] = -torch.inf, 0
    check_any(FORMS["paged attention"], case)


@pytest.mark.parametrize("kind", SCORES)
def test_every_kind_of_scores(kind):
    case = TOPK.case(N=2000)
    check_topk(on_cpu(case | {"logits": SCORES[kind](case["logits"])}))


@each_fullest_op
def test_strides_and_autocast_change_no_bits(form):
    case = on_cpu(form.case(dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        found = results(form, with_tensors(case, reversed_dimensions), form.trains)
    assert_same_bits(found, results(form, case, form.trains))


@each_fullest_op
def test_registration_and_fullgraph(form):
    """Transposed inputs, since a reference's results would take on their strides unless it is told not to."""
    case = with_tensors(on_cpu(form.case(dtype=torch.bfloat16)), reversed_dimensions)
    check_registration(form, case, form.trains)
    check_fullgraph(form, case, form.trains, "aot_eager")


@each_op
def test_the_logger_names_the_path_once(form, caplog):
    gattn.ops.utils.launch.log_once.cache_clear()
    with caplog.at_level(logging.INFO, "gattn"):
        for _ in range(2):
            form(**on_cpu(form.case()))
    assert caplog.messages == [f"{form.op} runs the PyTorch reference, because the Triton kernels need CUDA tensors"]
