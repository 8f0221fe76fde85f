"""A context as an op uses it. The op runs once on each of the rank's runs, as it would on a contiguous shard."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.checks import check_boundaries
from ..utils.private import assert_on_device
from .context import CPContext, Run

# From a run, its tokens, its documents' initial states and whether their final ones are wanted, to the op's results.
# Those are the outputs, the final states, and any others that are joined as the outputs are.
RunOp: TypeAlias = Callable[[Run, Any, Tensor | None, bool], Any]


class Shard:
    """It is checked against the op's tokens x [1, T / P, ...]."""

    def __init__(self, context: Any, name: str, x: Tensor, cu_seqlens: Tensor | None) -> None:
        check_is_context(context)
        if x.shape[:2] != (1, context._length):
            raise ValueError(
                f"with cp_context, {name} must be this rank's shard, of shape [1, {context._length}, ...], "
                f"got {list(x.shape)}"
            )
        if context._bounds.device != x.device:
            raise ValueError(f"cp_context must be built from cu_seqlens on {x.device}, got {context._bounds.device}")
        if cu_seqlens is not None:
            check_same_boundaries(cu_seqlens, context)
        self.runs, self.documents = context._runs, context._documents

    def scan(
        self, op: RunOp, tokens: dict[str, Tensor | None], initial_state: Tensor | None, output_final_state: bool
    ) -> tuple[Any, ...]:
        """The op's results for the whole shard. The states have a row for each document of the batch.

        Under the zigzag layout the last rank's runs are neighbours, and it carries the state from one to the other.
        """
        count, outputs, finals, carried = len(self.runs), [], [], None
        pieces = {name: self._by_run(x) for name, x in tokens.items()}
        for index, run in enumerate(self.runs):
            initial = None if initial_state is None else initial_state[run.first + run.continues : run.stop]
            if carried is not None:
                others = carried.new_zeros(run.documents - 1, *carried.shape[1:]) if initial is None else initial
                initial = torch.cat([carried, others])
            elif initial is not None:
                initial = pad_rows(initial, run.continues, 0)
            carries = count > 1 and run.goes_on == 1 and run.link.ranks_after == 0
            own = {name: each[index] for name, each in pieces.items()}
            output, final, *more = op(run, own, initial, output_final_state or carries)
            carried = final[-1:] if carries else None
            outputs.append((output, *more))
            if output_final_state:
                ending = run.documents - run.goes_on
                finals.append(pad_rows(final[:ending], run.first, self.documents - run.first - ending))
        output, *more = outputs[0] if count == 1 else [torch.cat(each, 1) for each in zip(*outputs, strict=True)]
        return output, sum(finals[1:], finals[0]) if finals else None, *more

    def _by_run(self, x: Tensor | None) -> Any:
        count = len(self.runs)
        return [x] * count if x is None or count == 1 else x.split([x.shape[1] // count] * count, 1)


def check_is_context(context: Any) -> None:
    if not isinstance(context, CPContext):
        raise TypeError(f"cp_context must come from gattn.build_cp_context, got {type(context).__name__}")


def check_same_boundaries(cu_seqlens: Any, context: CPContext) -> None:
    """fla's callers pass `cu_seqlens` beside the context, which takes its place. It must not say anything else."""
    if cu_seqlens is context.cu_seqlens or cu_seqlens is context._global_bounds:
        return
    check_boundaries(cu_seqlens, None)
    message = "with cp_context, cu_seqlens must be None, the context's, or those that the context was built from"
    known = [x for x in (context.cu_seqlens, context._global_bounds) if x is not None and x.shape == cu_seqlens.shape]
    if not known:
        raise ValueError(f"{message}, got others of shape {list(cu_seqlens.shape)}")
    assert_on_device((torch.stack(known).to(cu_seqlens.device) == cu_seqlens).all(1).any(), message)


def pad_rows(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1) + (before, after))
