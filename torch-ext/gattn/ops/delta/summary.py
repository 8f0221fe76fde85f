"""A family's summaries of whole sequences as an op."""

from functools import partial

from torch import Tensor

from ..common import naive
from ..common.inputs import DeltaInputs
from ..common.summary import new_offsets
from ..utils.op import Op
from .family import Family
from .stages import run_summary


def define_summary_op(family: Family) -> Op:
    """A summary has no queries, so in its `DeltaInputs` k stands in for them."""
    return Op(
        f"{family.name}_summary",
        kernels=partial(run_summary, family),
        reference=lambda inputs: naive.summaries(family.step, inputs.finished(), inputs.token_ranges()),
        fake=new_summaries,
        eager=True,
    )


def new_summaries(inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
    return inputs.new_transitions(inputs.sequences.total), new_offsets(inputs, inputs.sequences.total)
