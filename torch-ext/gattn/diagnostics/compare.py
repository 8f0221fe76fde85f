"""One case of `self_check`: the kernels' results against the PyTorch reference's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..ops.utils.launch import FORCES_REFERENCE, PATHS_TAKEN
from .cases import Arguments, Case

# The promised relative errors of outputs and of gradients. Indices must be equal.
BOUNDS_16_BIT, BOUNDS_FP32 = (6e-3, 1e-2), (2e-3, 2e-3)
DTYPES_16_BIT = (torch.bfloat16, torch.float16)


@dataclass
class Outcome:
    name: str
    paths: list[str] = field(default_factory=list)  # as the logger words them
    output_error: float | None = None  # the largest among its outputs
    gradient_error: float | None = None
    failure: str | None = None

    @property
    def ok(self) -> bool:
        return self.failure is None


def check_case(case: Case, device: torch.device) -> Outcome:
    """It sets context variables, so call it in a `Context` of its own. An exception is a failure like any other."""
    outcome = Outcome(", ".join(filter(None, (case.op.__name__, case.label))))
    try:
        PATHS_TAKEN.set(outcome.paths)
        outputs, gradients = results(case.op, case, lambda x: x.to(device, copy=True))
        FORCES_REFERENCE.set(True)
        expected = results(
            case.reference or case.op, case, lambda x: x.float() if x.dtype in DTYPES_16_BIT else x.clone()
        )
        outcome.output_error = max(relative_error(*pair) for pair in zip(outputs, expected[0], strict=True))
        outcome.gradient_error = max(map(relative_error, gradients, expected[1]), default=None)
    except Exception as error:
        outcome.failure = f"{type(error).__name__}: {error}".strip()
        return outcome

    is_fp32 = all(
        x.dtype == torch.float32 for x in case.arguments.values() if isinstance(x, Tensor) and x.is_floating_point()
    )
    output_bound, gradient_bound = BOUNDS_FP32 if is_fp32 else BOUNDS_16_BIT
    if outcome.output_error > output_bound:
        outcome.failure = f"an output is wrong: its error may be {output_bound:.0e} at most"
    elif (outcome.gradient_error or 0) > gradient_bound:
        outcome.failure = f"a gradient is wrong: its error may be {gradient_bound:.0e} at most"
    return outcome


def results(op: Callable[..., Any], case: Case, copy: Callable[[Tensor], Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the gradients, for copies of the case's tensors."""
    arguments: Arguments = {name: copy(x) if isinstance(x, Tensor) else x for name, x in case.arguments.items()}
    leaves = [arguments[name].requires_grad_() for name in case.differentiated]
    returned = op(**arguments)
    outputs = [returned] if isinstance(returned, Tensor) else [y for y in returned if y is not None]
    if not leaves:
        return outputs, []
    generator, tracked = torch.Generator().manual_seed(1), [y for y in outputs if y.requires_grad]
    # In bf16, so that every output's type holds the same values.
    d_outputs = [torch.randn(y.shape, generator=generator, dtype=torch.bfloat16).to(y) for y in tracked]
    with torch.autograd.set_multithreading_enabled(False):  # so the backward compiles here, and reports its paths
        return outputs, list(torch.autograd.grad(tracked, leaves, d_outputs))


def relative_error(found: Tensor, expected: Tensor) -> float:
    """‖found − expected‖ / ‖expected‖. It is infinite for a NaN, a misplaced infinity, or indices that differ."""
    found, expected = found.detach().cpu(), expected.detach()
    if found.shape != expected.shape:
        return math.inf
    if not found.is_floating_point():
        return 0.0 if torch.equal(found, expected) else math.inf
    found, expected = found.double(), expected.double()
    difference = (found - expected).where(found != expected, 0)
    error = (difference.norm() / expected.where(expected.isfinite(), 0).norm()).item()
    return math.inf if math.isnan(error) else error
