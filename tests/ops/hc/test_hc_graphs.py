"""The hyper-connection ops under torch.library's checks, torch.compile, autocast, CUDA graphs and other streams."""

import pytest
import torch

from helpers.cases import assert_same_bits, converted, results
from helpers.hc_cases import FEW, MANY, OPS, WITHOUT_COMB, each, each_form, each_op, few_and_many
from helpers.promises import (
    BACKEND,
    check_autocast,
    check_current_stream,
    check_fullgraph,
    check_no_host_sync,
    check_registration,
    check_replay,
    step,
)
from helpers.support import DEVICE, gattn


def head_into(**case):
    out = torch.empty_like(case["x"][..., 0, :], memory_format=torch.contiguous_format)
    gattn.hc_head(**case, out=out)
    return {"collapsed": out}


@each(*OPS, on_gpu=WITHOUT_COMB)
def test_opcheck(form):
    check_registration(form, form.case(2), True, backward_ops=form.mixes + form.projects)


@each_form
def test_fullgraph(form):
    check_fullgraph(form, form.case(2), True)


def test_the_head_with_out_passes_opcheck_and_compiles():
    check_registration(head_into, OPS["head"].case(2), False)
    check_fullgraph(head_into, OPS["head"].case(2), False)


@each("post_pre", "head", on_gpu=["pre", "post"])
def test_one_graph_supports_every_token_count(form):
    torch.compiler.reset()
    compiled = torch.compile(form, fullgraph=True, dynamic=True, backend=BACKEND)
    with torch._dynamo.config.patch(error_on_recompile=True):
        # The first call's sizes differ from n and from the scales' count, or they are taken to equal them always.
        for tokens in [(2, 5), (3, 2), *([(7, 9), (7, 99), (7, 199)] if DEVICE == "cuda" else [])]:
            case = form.case(tokens)
            assert_same_bits(results(compiled, case), results(form, case))


@each_op
def test_autocast_changes_no_bits(form):
    check_autocast(form, form.case(2), True)


@each_op
def test_autocast_leaves_fp32_streams_in_fp32(form):
    case = form.case(2, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = results(form, case)
    assert {x.dtype for x in found.values()} == {torch.float32}
    assert_same_bits(found, results(form, case))


@each_op
def test_meta_tensors_give_the_shapes_and_types(form):
    case = form.case((1, 2))
    found, expected = step(form, converted(case, lambda x: x.to("meta")), True), step(form, case, True)
    assert [(x.shape, x.dtype) for x in found.values()] == [(x.shape, x.dtype) for x in expected.values()]


@pytest.mark.gpu
@few_and_many
@each_form
def test_no_host_sync(form, tokens):
    check_no_host_sync(form, form.case(tokens), True)


@pytest.mark.gpu
@each_op
def test_the_current_stream_is_used(form):
    check_current_stream(form, form.case(), True)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "backward"), [(1, False), (FEW, True), (MANY, True)])
@each_form
def test_a_captured_step_replays_with_other_values(form, tokens, backward):
    check_replay(form, lambda seed: form.case(tokens, seed=seed), backward)


@pytest.mark.gpu
def test_a_captured_head_writes_into_out():
    check_replay(head_into, lambda seed: OPS["head"].case(seed=seed), False)
