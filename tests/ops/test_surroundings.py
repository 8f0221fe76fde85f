"""Every op under what torch may do around it: forward mode, export, saved-tensor hooks, late threads and other GPUs."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
import triton
from torch.autograd import forward_ad
from torch.export import Dim

from helpers import dsa_cases as dsa
from helpers import hc_cases as hc
from helpers.cases import (
    TOKEN_INPUTS,
    assert_all_close,
    assert_same_bits,
    converted,
    is_float,
    kda_case,
    named_outputs,
    norm_case,
    results,
    reversed_dimensions,
    shifted,
    with_tensors,
)
from helpers.delta_calls import CALLS, SMALL
from helpers.isolated import run_as_user
from helpers.sources import VARIANT
from helpers.support import gattn


class Call(NamedTuple):
    function: Any
    make: Any
    trains: bool
    by_token: Any = ()  # the inputs with a dimension of tokens
    dimension: int = 0


OPS = {
    **{name: Call(*call, TOKEN_INPUTS, 1) for name, call in CALLS.items()},
    "norm": Call(gattn.rms_norm_gated, norm_case, True, TOKEN_INPUTS, 1),
    **{
        f"hc_{name}": Call(form, lambda form=form: form.case(3), True, {"x", "y", "post", "comb"})
        for name, form in hc.OPS.items()
    },
    **{
        name: Call(form, lambda form=form: form.case(3), form.trains, dsa.QUERY_INPUTS)
        for name, form in dsa.FORMS.items()
    },
}
TRAINING = {name: call for name, call in OPS.items() if call.trains}
each_op = pytest.mark.parametrize("call", OPS.values(), ids=OPS)
each_training_op = pytest.mark.parametrize("call", TRAINING.values(), ids=TRAINING)


@pytest.mark.usefixtures("each_path")
@each_op
def test_forward_mode_is_an_error(call):
    case = call.make()
    name, x = next(
        (name, x) for name, x in case.items() if is_float(x) and (name != "q" or "summar" not in str(call.function))
    )

    def function(x):
        return next(iter(named_outputs(call.function(**case | {name: x})).values())).float().sum()

    def with_duals():
        with forward_ad.dual_level():
            function(forward_ad.make_dual(x, x))

    function(x)  # so that any plan exists
    attempts = [with_duals, lambda: torch.func.jvp(function, (x,), (x,))]
    for attempt in [*attempts, lambda: torch.func.jvp(torch.func.grad(function), (x,), (x,))]:
        with pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
            attempt()


def test_forward_mode_passes_over_an_op_that_no_tangent_reaches():
    case = norm_case(prenorm=False, dtype=torch.float32)
    one = torch.ones_like(case["x"])
    y, tangent = torch.func.jvp(lambda factor: factor * gattn.rms_norm_gated(**case), (one,), (one,))
    assert torch.equal(y, tangent)


@pytest.mark.parametrize("relayout", [shifted, reversed_dimensions])
@each_training_op
def test_saved_tensors_may_come_back_as_any_view(call, relayout):
    case = call.make()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, relayout):
        found = results(call.function, case)
    assert_all_close(found, results(call.function, case), torch.bfloat16)


class Exported(torch.nn.Module):
    def __init__(self, function, options):
        super().__init__()
        self.function, self.options = function, options

    def forward(self, tensors):
        return named_outputs(self.function(**self.options, **tensors))


def exported(function, case, dimensions):
    tensors = {name: x for name, x in converted(case, torch.Tensor.requires_grad_).items() if torch.is_tensor(x)}
    module = Exported(function, {name: x for name, x in case.items() if name not in tensors})
    program = torch.export.export(module, (tensors,), dynamic_shapes=({name: dimensions(name) for name in tensors},))
    return lambda **inputs: program.module()({name: inputs[name] for name in tensors})


@each_training_op
def test_export_with_a_dynamic_length_and_gradients(call, deterministic):
    case, length = call.make(), Dim("length", min=8 if "weight" in call.make() else 2, max=2**20)
    case = with_tensors(case, lambda x: torch.cat([x, x, x], call.dimension), call.by_token)
    program = exported(call.function, case, lambda name: {call.dimension: length} if name in call.by_token else None)
    case = with_tensors(case, lambda x: torch.cat([x, x], call.dimension).detach(), call.by_token)
    assert_same_bits(results(program, case), results(call.function, case))


def test_one_export_serves_any_batch_and_segmented_lengths(short_segments):
    sizes = SMALL | {"initial_state": None, "output_final_state": False}
    dimensions = {0: Dim("batch", max=1024), 1: Dim("length", max=2**20)}
    program = exported(gattn.chunk_kda, kda_case(2, 9, **sizes), lambda name: dimensions)
    case = kda_case(3, 200, **sizes)
    assert_same_bits(results(program, case), results(gattn.chunk_kda, case))


def test_the_first_backward_may_run_after_the_main_thread_has_ended(tmp_path):
    """It starts threads: on a GPU to compile its kernels, and on the CPU to differentiate the reference."""
    script = f"""
        import kernels, pathlib, threading, torch

        gattn = kernels.get_local_kernel(pathlib.Path({str(VARIANT)!r}))
        gattn.ops.utils.launch.INTERPRETED = False
        x = torch.rand(1, 5, 1, 16, device=DEVICE, requires_grad=True)
        o, _ = gattn.chunk_kda(x, x, x, -x, x[..., 0])

        def late():
            threading.main_thread().join()
            threading.Event().wait(0.5)  # for Python to shut its executors down
            o.sum().backward()
            print(x.grad.isfinite().all().item())

        threading.Thread(target=late).start()
    """
    assert run_as_user(script, cwd=tmp_path).split() == ["True"]


@pytest.mark.parametrize("name", ["chunk", "recurrent", "gdn", "hc_pre", "attention", "quantize"])
def test_another_makers_gpu_is_named(name, monkeypatch):
    case, utils = OPS[name].make(), gattn.ops.utils
    driver = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="hip", arch="gfx942"), get_current_device=lambda: -1
    )
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Instinct MI300X")
    monkeypatch.setattr(utils.card, "card_of", utils.card.card_of.__wrapped__)
    monkeypatch.setattr(utils.plans, "PLANS", {})
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        monkeypatch.setattr(utils.card, "INTERPRETED", False)
        monkeypatch.setattr(utils.launch, "INTERPRETED", False)
    with pytest.raises(ValueError, match=r"^AMD Instinct MI300X \(gfx942\) is not supported"):
        OPS[name].function(**case)
