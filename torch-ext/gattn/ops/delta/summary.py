"""A family's summaries of whole sequences as a `torch.library` op."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..common import naive
from ..common.inputs import SCHEMA, DeltaInputs
from ..common.summary import new_offsets
from ..utils.launch import choose_kernels
from .stages import Family, run_summary


def define_summary_op(family: Family) -> Any:
    """It takes the fields of `DeltaInputs`. A summary has no queries, so k stands in for them."""

    @torch.library.custom_op(
        add_op_namespace_prefix(f"{family.name}_summary"), mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor)"
    )
    def op(*fields: Any) -> tuple[Tensor, Tensor]:
        inputs = DeltaInputs(*fields)
        if choose_kernels(f"{family.name}_summary", *inputs.floats):
            return run_summary(family, inputs)
        return naive.summaries(family.step, inputs.finished(), inputs.spans())

    @op.register_fake
    def _(*fields: Any) -> tuple[Tensor, Tensor]:
        inputs = DeltaInputs(*fields)
        return inputs.new_transitions(inputs.sequences.total), new_offsets(inputs, inputs.sequences.total)

    return op
