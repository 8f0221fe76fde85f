"""Checks of what every op promises beside its accuracy. Each takes the op and its keyword arguments."""

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helpers.cases import assert_same_bits, converted, named_outputs, results, with_tensors
from helpers.support import DEVICE, forget_plans

# Inductor needs a C++ compiler and many seconds for each CPU graph.
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "gattn" in op.namespace:
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        sizes = [x.untyped_storage().nbytes() // x.itemsize for x in tree_leaves(result) if torch.is_tensor(x)]
        self.elements = max([self.elements, *sizes])
        return result


def check_registration(function, case, backward, backward_ops=1):
    """opcheck also compares the workspaces, so a packed case must cover every token and use every chunk index."""
    with RecordOps() as recorded:
        results(function, case, backward)
    assert len(recorded.calls) == 1 + backward * backward_ops
    for op, arguments in recorded.calls:
        if "backward" in op.name():
            arguments = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        torch.library.opcheck(op, arguments)


def check_fullgraph(function, case, backward, backend=BACKEND):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    assert_same_bits(results(compiled, case, backward), results(function, case, backward))


def check_autocast(function, case, backward):
    with torch.autocast(DEVICE, torch.float16):
        found = results(function, case, backward)
    assert_same_bits(found, results(function, case, backward))


def step(function, case, backward):
    """A forward and backward that make nothing on the host."""
    case = converted(case, lambda x: x.detach().requires_grad_(backward))
    outputs = list(named_outputs(function(**case)).values())
    leaves = [x for x in case.values() if torch.is_tensor(x) and x.requires_grad]
    live = [y for y in outputs if y.requires_grad]
    found = [*outputs, *(torch.autograd.grad(live, leaves, live, materialize_grads=True) if backward else ())]
    return {index: x.detach() for index, x in enumerate(found)}


def check_no_host_sync(function, case, backward):
    expected = step(function, case, backward)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(function, case, backward)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(found, expected)


def check_current_stream(function, case, backward):
    expected = step(function, case, backward)
    late = converted(case, torch.zeros_like)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would run before the inputs arrive
        for name, x in late.items():
            if torch.is_tensor(x):
                x.copy_(case[name])
        found = step(function, late, backward)
    stream.synchronize()
    assert_same_bits(found, expected)


def check_replay(function, make, backward):
    case = make(0)
    step(function, case, backward)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(function, case, backward)
    for seed in (1, 2):
        for name, x in make(seed).items():
            if torch.is_tensor(x):
                case[name].copy_(x)
        graph.replay()
        assert_same_bits(captured, step(function, case, backward))


def check_nothing_is_copied(function, case):
    function(**case)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(**case)
    assert not {"aten::contiguous", "aten::clone"} & {event.name for event in profile.events()}


def check_another_gpu(function, case, backward):
    with torch.cuda.device(0):
        found = results(function, with_tensors(case, lambda x: x.to("cuda:1")), backward)
    assert {x.device.index for x in found.values()} == {1}
    assert_same_bits(with_tensors(found, lambda x: x.to("cuda:0")), results(function, case, backward))


def check_device_guards(function, case, backward, monkeypatch):
    """Every launch is made inside a guard for the inputs' device."""
    guards, launches = [], []

    class Guard(torch.cuda.device_of):
        def __enter__(self):
            guards.append(self.idx)

        def __exit__(self, *error):
            guards.pop()

    function(**case)  # so that the probes of the device and the interpreter are cached
    forget_plans()
    index = triton.runtime.jit.KernelInterface.__getitem__
    monkeypatch.setattr(torch.cuda, "device_of", Guard)
    monkeypatch.setattr(
        triton.runtime.jit.KernelInterface,
        "__getitem__",
        lambda kernel, grid: launches.append(list(guards)) or index(kernel, grid),
    )
    results(function, case, backward)
    assert launches
    assert all(active == [next(iter(case.values())).get_device()] for active in launches)


def check_refusal(function, case, error, message, monkeypatch):
    monkeypatch.setattr(triton.runtime.jit.KernelInterface, "__getitem__", lambda *_: pytest.fail("a kernel ran"))
    with pytest.raises(error, match=message):
        function(**case)
