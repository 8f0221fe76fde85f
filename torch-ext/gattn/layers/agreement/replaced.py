"""The code of transformers that gattn's layers run in place of, and the files whose conventions they rely on."""

import importlib.util
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ..models import Rule
from ..swaps import ReplaceForward, ReplaceHooks
from .source import file_fingerprint, fingerprint, with_nested

SHARED_MODULES = (
    "cache_utils",
    "masking_utils",
    "modeling_layers",
    "integrations.hub_kernels",
    "integrations.sdpa_attention",
)
# The submodules whose weights or settings a layer reads, without calling them, by family.
BYPASSED_SUBMODULES = {
    "kda": ("forget_gate", "o_norm", "gate", "experts"),
    "gdn": ("norm", "o_norm"),
    "hc": ("input_norm",),
    "dsa": ("scorer", "q_b_norm"),
}
MODEL_CODE, LIBRARY_CODE = "transformers.models.", ("transformers.", "kernels.", "torch.")


def files_fingerprint(model_type: str) -> str:
    own = [f"models.{model_type}.{kind}_{model_type}" for kind in ("modeling", "configuration")]
    specs = [importlib.util.find_spec(f"transformers.{name}") for name in (*own, *SHARED_MODULES)]
    return fingerprint([spec and spec.origin and file_fingerprint(spec.origin) for spec in specs])


def replaced_pairs(module: nn.Module, rule: Rule) -> list[tuple[Any, Any]]:
    """Each stock forward or hook that the rule replaces, with the layer that takes its place."""
    if isinstance(rule.swap, ReplaceForward):
        return [(type(module).forward, rule.swap.layer)]
    if isinstance(rule.swap, ReplaceHooks):
        hooks = vars(module)["_kernel_funcs"]
        return [(getattr(hooks, "own", hooks)[name], layer) for name, layer in rule.swap.hooks.items()]
    return []


def replaced_functions(module: nn.Module, rule: Rule) -> list[FunctionType]:
    """The replaced forwards and hooks, those of bypassed submodules, and the model's helpers that any of them names."""
    roots = [(stock, type(module)) for stock, _ in replaced_pairs(module, rule)]
    if isinstance(rule.swap, ReplaceForward):
        bypassed = [type(child) for name, child in module.named_children() if name in BYPASSED_SUBMODULES[rule.family]]
        roots += [(cls.forward, cls) for cls in bypassed]
    found: dict[FunctionType, None] = {}

    def follow(function: FunctionType | None, owner: type) -> None:
        if function is not None and function not in found:
            found[function] = None
            for helper in _named_in(function, owner) if is_model_code(function) else ():
                follow(undecorated(helper), owner)

    for stock, owner in roots:
        if (function := undecorated(stock)) is not None and is_model_code(function):
            follow(function, owner)
    return list(found)


def is_model_code(function: FunctionType) -> bool:
    """Not a patch, which `functools.wraps` would give the same `__module__`."""
    return function.__globals__.get("__name__", "").startswith(MODEL_CODE)


def undecorated(target: Any) -> FunctionType | None:
    """A model's own function, or a patch of one. None for a library's, and for what is no function."""
    if isinstance(target, nn.Module):  # `kernels` makes a hook a module, whose forward holds the function
        held = inspect.getclosurevars(type(target).forward).nonlocals.values()
        target = next(filter(inspect.isfunction, held), None)
    target = getattr(target, "fget", None) if isinstance(target, property) else target
    while isinstance(target, FunctionType):
        if is_model_code(target) or not target.__globals__.get("__name__", "").startswith(LIBRARY_CODE):
            return target
        target = getattr(target, "__wrapped__", None)
    return None


def _named_in(function: FunctionType, owner: type) -> Iterator[Any]:
    """The globals, and the members of its class, that go by a name that the function uses."""
    for code in with_nested(function.__code__):
        for name in code.co_names:
            yield from (function.__globals__.get(name), getattr(owner, name, None))
