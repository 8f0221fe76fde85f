"""What the GPU offers a kernel. Tuning tables ask this record what a card can do, and not which card it is."""

import functools
from typing import Literal, NamedTuple, TypeVar

import torch
import triton

Config = TypeVar("Config")

# Triton chose between its compiler and its interpreter when it decorated the kernels, at this same import.
INTERPRETED: bool = triton.knobs.runtime.interpret


class Card(NamedTuple):
    capability: int  # such as 90
    shared_memory: int  # KiB that one block may have
    multiprocessors: int  # SMs

    @property
    def mma(self) -> Literal["mma.sync", "wgmma", "tcgen05"]:
        """The MMA instruction for large tiles. The last two read their operands from shared memory."""
        return "wgmma" if self.capability // 10 == 9 else "tcgen05" if self.capability // 10 in (10, 11) else "mma.sync"

    def first_fitting(self, *table: tuple[int, Config]) -> Config:
        """From rows of (KiB of shared memory, config), largest first. The last is taken if no other fits."""
        return next((config for needed, config in table if needed <= self.shared_memory), table[-1][1])


H100 = Card(capability=90, shared_memory=227, multiprocessors=132)  # and the H200


def current_card() -> Card:
    return card_of(None if INTERPRETED else triton.runtime.driver.active.get_current_device())


def card_holding(x: torch.Tensor) -> Card:
    return card_of(x.get_device())


@functools.cache
def card_of(device: int | None) -> Card:
    """None is the interpreter, which stands in for an H100."""
    if device is None:
        return H100
    driver = triton.runtime.driver.active
    with torch.cuda.device(device):
        target = driver.get_current_target()
    if target.backend != "cuda":  # ROCm's tensors are CUDA tensors to torch
        name = torch.cuda.get_device_name(device)
        raise ValueError(f"{name} ({target.arch}) is not supported: gattn's kernels need an NVIDIA GPU")
    properties = driver.utils.get_device_properties(device)
    return Card(target.arch, properties["max_shared_mem"] // 1024, properties["multiprocessor_count"])
