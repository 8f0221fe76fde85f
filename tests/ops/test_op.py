"""What `Op`, the card's record and `Stage` give every op."""

import gc
import logging
import weakref
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch import Tensor

from helpers import dsa_cases as dsa
from helpers import hc_cases as hc
from helpers.cases import assert_same_bits, results
from helpers.support import CARDS, DEVICE, gattn, pretend_to_be

utils = gattn.ops.utils
Op, save, saved = utils.op.Op, utils.autograd.save, utils.autograd.saved


class Line(NamedTuple):
    slope: Tensor
    intercept: Tensor | None
    repeats: int


def on_line(x: Tensor, line: Line) -> Tensor:
    return line.repeats * line.slope * x


def line_gradients(ctx, dy):
    x, line = saved(ctx)
    return {"slope": line.repeats * x * dy, "x": line.repeats * line.slope * dy}


def add_into(out: Tensor, x: Tensor) -> None:
    out += x


line_op = Op("test_line", kernels=on_line, reference=on_line, fake=lambda x, line: torch.empty_like(x))
line_op.define_backward(lambda ctx, y, x, line: save(ctx, x, line), line_gradients)
add_op = Op("test_add", kernels=add_into, reference=add_into, fake=lambda out, x: None, mutates=["out"], eager=True)


@pytest.mark.parametrize("eager", [False, True])
def test_records_pass_through_and_gradients_go_by_name(eager, monkeypatch):
    monkeypatch.setattr(line_op, "eager", eager)
    x, slope, intercept = (torch.tensor(value, device=DEVICE, requires_grad=True) for value in (2.0, 5.0, 0.0))
    y = line_op(x, Line(slope, intercept, 3))
    y.backward()
    assert (y.item(), x.grad.item(), slope.grad.item(), intercept.grad) == (30, 15, 6, None)
    assert (y.grad_fn.name() == "EagerOpBackward") == eager


def test_saved_tensors_go_with_the_graph(monkeypatch):
    monkeypatch.setattr(line_op, "eager", True)
    x, slope = torch.ones(2, device=DEVICE, requires_grad=True), torch.ones(2, device=DEVICE)
    gc.disable()
    try:
        y, alive = line_op(x, Line(slope, None, 1)), weakref.ref(slope)
        del slope
        y.sum().backward()
        assert alive() is None
    finally:
        gc.enable()


def test_autograd_sees_an_eager_write(monkeypatch):
    monkeypatch.setattr(add_op, "kernels", lambda out, x: None)  # as for a kernel, torch sees no write
    out = torch.ones(2, device=DEVICE)
    add_op(out, out)
    assert out._version > 0


FORMS = {
    **{f"hc_{name}": form for name, form in hc.OPS.items()},
    **{"attention": dsa.ATTENTION, "loss": dsa.LOSS, "logits": dsa.LOGITS, "indexer_topk": dsa.INDEXER_TOPK},
    **{"topk": dsa.TOPK, "quantize": dsa.QUANTIZE},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_eager_path_gives_the_registered_ops_bits(form, deterministic, monkeypatch):
    case, trains = form.case(1), getattr(form, "trains", True)
    with mock.patch.object(torch.library.CustomOpDef, "__call__", None):
        found = results(form, case, trains)
    monkeypatch.setattr(Op, "eager", property(lambda op: False), raising=False)
    assert_same_bits(found, results(form, case, trains))


def test_no_plan_launches_while_precompiling():
    kernel, compiled = mock.MagicMock(), mock.Mock()
    plan = utils.plans.Plan(kernel, programs=1, num_warps=1, outputs=[], constants=(), compiled=compiled)
    token = utils.launch.PRECOMPILING.set(True)
    plan.run([torch.ones(1)])
    utils.launch.PRECOMPILING.reset(token)
    assert (kernel.warmup.call_count, kernel.__getitem__.call_count, compiled.call_count) == (1, 0, 0)


@pytest.mark.gpu
def test_the_record_is_of_this_card():
    properties = torch.cuda.get_device_properties()
    shared_memory = properties.shared_memory_per_block_optin // 1024
    expected = (10 * properties.major + properties.minor, shared_memory, properties.multi_processor_count)
    assert utils.card.current_card() == expected


def test_each_cards_kind_of_mma():
    kinds = {capability: card.mma for capability, card in CARDS.items() if card.mma != "mma.sync"}
    assert kinds == {90: "wgmma", 100: "tcgen05"}


@pytest.mark.parametrize(("capability", "keys"), [(75, 16), (89, 16), (80, 64), (100, 64)])
def test_a_card_gets_the_largest_tiles_that_fit(capability, keys, monkeypatch):
    pretend_to_be(capability, monkeypatch)
    q = torch.empty(2, 128, 576, dtype=torch.bfloat16)
    tiling = gattn.ops.dsa.attention.bwd_dq.choose_tiling(q, gattn.ops.dsa.common.keys.keys_of(q[0], None))
    assert tiling.keys == keys


def test_a_stage_takes_the_first_kernel_that_supports_the_call(caplog):
    def candidate(name, least):
        return utils.stage.Candidate(
            name, lambda size: name, lambda size: f"{size} < {least}" if size < least else None
        )

    stage = utils.stage.Stage("A stage", candidate("wide", 64), candidate("narrow", 16), candidate("any", 0))
    with caplog.at_level(logging.INFO, "gattn"):
        assert [stage.choose(size) for size in (64, 16, 1)] == ["wide", "narrow", "any"]
    assert caplog.messages[-1] == "A stage runs any, because 1 < 64 and 1 < 16"
    with pytest.raises(NotImplementedError, match="A stage has no kernel for this call, because -1 < 64 and"):
        stage.choose(-1)


def test_a_misspelt_gradient_is_not_dropped():
    op = Op("test_misspelt", kernels=on_line, reference=on_line, fake=lambda x, line: torch.empty_like(x))
    op.define_backward(lambda *_: None, lambda ctx, dy: {"slop": dy})
    x = torch.ones((), device=DEVICE, requires_grad=True)
    with pytest.raises(AssertionError, match="test_misspelt has no input named {'slop'}"):
        op(x, Line(x, None, 1)).backward()
