"""The benchmark's measures. Times are in milliseconds."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
Measure = TypeVar("Measure", bound=Callable[..., object])
WALL_CLOCK_JOBS: set[object] = set()


def before_profiling(job: Measure) -> Measure:
    """Mark a job that takes wall times, to run first. Once the profiler has run, the host's launches stay slower."""
    WALL_CLOCK_JOBS.add(job)
    return job


def kernel_times(call: Call, repeats: int = 10) -> dict[str, float]:
    """Each kernel's GPU time in one call. Their sum charges nobody for their Python."""
    for _ in range(3):
        call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    events = [event for event in profiler.key_averages() if event.device_type == DeviceType.CUDA]
    return {event.key: event.device_time_total / repeats / 1000 for event in events}


def wall_time(call: Call, repeats: int = 100, rounds: int = 7) -> float:
    """The whole eager call, Python included: the median over rounds of back-to-back calls."""
    times = []
    for _ in range(rounds + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000 / repeats)
    return statistics.median(times[1:])


def wall_times_in_turns(calls: Sequence[Call], repeats: int, rounds: int) -> list[float]:
    """Each call's `wall_time`, with one round of each after another."""
    turns = [[wall_time(call, repeats, rounds=1) for call in calls] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def replay_time(call: Call, repeats: int = 20) -> float:
    """One of several calls in a CUDA graph."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return wall_time(graph.replay, repeats=20) / repeats


def peak_memory(call: Call) -> tuple[float, float]:
    """MiB at the call's peak: in all, and beyond what was held before it."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    peak = torch.cuda.max_memory_allocated()
    return peak / 2**20, (peak - before) / 2**20


def kept_memory(forward: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor]) -> float:
    """MiB that a layer holds until its backward: what the forward leaves beside its output, and the inputs it saves."""
    saved = set()

    def note(x: torch.Tensor) -> torch.Tensor:
        saved.add(x.data_ptr())
        return x.detach()

    before = torch.cuda.memory_allocated()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        output = forward()
    left = torch.cuda.memory_allocated() - before - output.nbytes
    return (left + sum(x.nbytes for x in inputs if x.data_ptr() in saved)) / 2**20


def time_and_peak(call: Call, repeats: int = 1) -> dict[str, float | str]:
    """A model's wall time, and its peak in GiB with the weights."""
    try:
        return {"ms": wall_time(call, repeats, rounds=3), "gib": peak_memory(call)[0] / 1024}
    except torch.OutOfMemoryError:
        return {"ms": "out of memory"}
