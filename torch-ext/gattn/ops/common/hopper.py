"""Whether a chunked call can take the kernels that are written in Gluon for Hopper."""

import torch

from ..utils.hopper import choose_gluon
from ..utils.tiles import Strided
from .inputs import DeltaInputs


def obstacle(inputs: DeltaInputs, copied: tuple[Strided, ...], needs_unit_keys: bool) -> str | None:
    if inputs.q.dtype != torch.bfloat16 or inputs.q.shape[3] != 128 or inputs.v.shape[3] % 16:
        return "Hopper's needs bf16 inputs, K = 128 and V a multiple of 16"
    if needs_unit_keys and not inputs.normalize:
        return "Hopper's needs use_qk_l2norm_in_kernel"
    if any(x.data.data_ptr() % 16 or any(stride % 16 for stride in x[1:]) for x in copied):
        return "Hopper's needs inputs aligned to 16 bytes, with strides that are multiples of 16"
    return None


def serves(stage: str, inputs: DeltaInputs, *copied: Strided, needs_unit_keys: bool = False) -> bool:
    """It logs the choice. `copied` are the inputs that the kernel takes straight to shared memory."""
    return choose_gluon(stage, obstacle(inputs, copied, needs_unit_keys))
