"""Every private name of torch that gattn uses. Each is looked up when it is called, so that none can break the import.

tests/packaging/test_private_names.py has a test for each. Triton's are in `releases.py`.
"""

import inspect
import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
NO_GRAD_MODULE = "torch.utils._contextlib"  # where a function that `torch.no_grad` has decorated seems to come from
REPLICATE_METHOD = "_replicate_for_data_parallel"  # by which `nn.DataParallel` copies a module


def is_in_mode_or_transform() -> bool:
    """Whether a `TorchDispatchMode`, a `torch.func` transform, forward mode or the JIT's tracer is active."""
    return (
        torch.utils._python_dispatch.is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def may_have_tangents(tensors: list[Tensor]) -> bool:
    """For forward-mode differentiation. A transform inside `jvp`, such as `grad`, hides its tensors' tangents."""
    if torch.autograd.forward_ad._current_level < 0:
        return False
    innermost = torch._C._functorch.peek_interpreter_stack()
    if innermost is not None and innermost.key() != torch._C._functorch.TransformType.Jvp:
        return True
    nested = torch._functorch.eager_transforms.JVP_NESTING > 1
    return nested or any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting` is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def introduce_to_inductor(name: str) -> None:
    """Register the op "namespace::name" as Inductor would on meeting it, if Inductor is loaded.

    Before torch 2.13 it first prints the arguments of an op that is new to it, with each earlier op once for every
    path to them. Behind a model's hyper-connections, that takes a time exponential in the number of layers.
    """
    if torch.__version__ >= "2.13" or (lowering := sys.modules.get("torch._inductor.lowering")) is None:
        return
    op = operator.attrgetter(name.replace("::", "."))(torch.ops).default
    if op not in lowering.lowerings:
        layouts = lowering.tag_to_layout_constraint(torch._library.utils.get_layout_constraint_tag(op))
        lowering.make_fallback(op, layout_constraint=layouts)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion with no host sync, which compiled code and CUDA graphs can hold."""
    torch._assert_async(condition, message)


def process_group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def is_in_context_parallel() -> bool:
    """Whether torch's experimental `context_parallel` is active. Its only public sign is that it replaces SDPA."""
    sdpa = nn.functional.scaled_dot_product_attention
    return isinstance(sdpa, FunctionType) and sdpa.__module__.startswith("torch.distributed.tensor.")


def context_parallel_sharding() -> tuple[Any, bool]:
    """Inside `context_parallel`: its process group, and whether it has sharded the inputs in zigzag order."""
    options = sys.modules[nn.functional.scaled_dot_product_attention.__module__]._cp_options
    mesh = inspect.getclosurevars(nn.functional.scaled_dot_product_attention).nonlocals["device_mesh"]
    return mesh.get_group(), options.enable_load_balance


def active_ddp_module() -> Any:
    """The `DistributedDataParallel` whose forward is running, or None."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def unshard_before_backward_of(unit: Any, x: Tensor) -> None:
    """Have an FSDP2 unit gather its weights when the backward reaches x, as it does for its own outputs."""
    unit._get_fsdp_state()._register_pre_backward_hook(x)


def torch_hooks(module: nn.Module) -> list[Any]:
    """Its forward and backward hooks, and the global ones."""
    tables = [getattr(module, name) for name in HOOK_TABLES]
    tables += [getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES]
    return [hook for table in tables for hook in table.values()]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def remove_forward_pre_hooks(module: nn.Module, is_unwanted: Callable[[Any], bool]) -> None:
    """For hooks whose handles were not kept."""
    for key in [key for key, hook in module._forward_pre_hooks.items() if is_unwanted(hook)]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def replace_weight(module: nn.Module, name: str, value: Tensor) -> None:
    """Replace a parameter or buffer. accelerate's `init_empty_weights` would divert `setattr` to the meta device."""
    if name in module._parameters:
        module._parameters[name] = nn.Parameter(value)
    else:
        module._buffers[name] = value
