"""What the delta rules' Gluon kernels for Hopper need of a call.

They read and write the same workspace as the portable kernels, so each stage chooses its kernel on its own.
"""

import torch

from ..utils.tiles import Strided
from .inputs import DeltaInputs


def unmet_need(inputs: DeltaInputs, *copied: Strided) -> str | None:
    """`copied` are the inputs that the kernel copies straight to shared memory, with cp.async."""
    if inputs.q.dtype != torch.bfloat16 or inputs.q.shape[3] != 128 or inputs.v.shape[3] % 16:
        return "bf16 inputs, K = 128 and V a multiple of 16"
    if any(x.data.data_ptr() % 16 or any(stride % 16 for stride in x[1:]) for x in copied):
        return "inputs aligned to 16 bytes, with strides that are multiples of 16"
    return None
