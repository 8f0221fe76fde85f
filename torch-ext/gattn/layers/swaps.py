"""The ways in which `kernelize` changes one module, and their undoing.

Each of these lives in the module's own `__dict__`. No class and no global mapping is touched, so other models stay
as they are, and a copy of the model carries both the change and what undoes it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import nn

from ..ops.utils.private import NO_GRAD_MODULE, REPLICATE_METHOD
from .agreement.tested import RELEASES

Layer = type[nn.Module]
INNER_FORWARD, DISPLACED_FORWARD = "_gattn_inner_forward", "_gattn_displaced_forward"
GUARD = "gattn_forward_guard"
# The modules that a stock forward and its decorators come from.
STOCK_SOURCES = ("transformers.", "kernels.", NO_GRAD_MODULE)
# transformers declares its kernel hooks only if it finds the release of `kernels` that this extra installs.
PIP_COMMAND = f'pip install "transformers[kernels]=={RELEASES[-1]}"'


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")


@dataclass(frozen=True)
class BundledRepository:
    """A repository, for the `kernels` library, of one layer of this very copy of the package."""

    layer: Layer

    @property
    def layer_name(self) -> str:
        return self.layer.__name__

    def load(self) -> Layer:
        return self.layer

    def __str__(self) -> str:
        return f"gattn's layer `{self.layer_name}`"


def kernelized(target: nn.Module, layer: Layer) -> nn.Module:
    """Have the `kernels` library check `layer` against `target` and bind its forward."""
    import kernels

    # The layers choose by their tensors' device on each call, so the device here is only the mapping's key. The
    # strictest mode makes the library check that they support every mode.
    mapping: Any = {target.kernel_layer_name: {"cpu": BundledRepository(layer)}}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
        kernels.kernelize(target, mode=mode, device="cpu", use_fallback=False)
    if "forward" not in vars(target):
        raise RuntimeError("the kernels library swaps no layer while DISABLE_KERNEL_MAPPING is set")
    return target


def stand_in_for(layer: Layer, name: str) -> nn.Module:
    """A module with the kernel hook `name` and `layer`'s own signature. `agreement/` checks the stock signature."""
    import kernels

    stand_in = type(layer.__name__, (nn.Module,), {"forward": layer.forward})
    kernels.replace_kernel_forward_from_hub(stand_in, name)
    return stand_in()


def kernelized_hook(stock: Any, layer: Layer) -> nn.Module:
    """A hook of the stock type can be pickled, but `kernels` gives it only a layer with the same parameters."""
    try:
        return kernelized(type(stock)(), layer)
    except TypeError:
        return kernelized(stand_in_for(layer, stock.kernel_layer_name), layer)


class HookOverlay(dict[str, nn.Module]):
    """A module's `_kernel_funcs`, with gattn's hooks laid over the module's own.

    transformers runs `kernels.kernelize` again on each change of mode, and that resets every hook that its mapping
    doesn't name. It finds hooks through `values()`, while a forward pass finds them by name. So `values()` gives the
    module's own hooks: they keep following the user's mappings, ready for `unkernelize`, and gattn's stay in force.
    """

    def __init__(self, own: dict[str, nn.Module]) -> None:
        super().__init__(own)
        self.own = own

    def values(self) -> Any:
        return self.own.values()


@dataclass(frozen=True)
class ReplaceHooks:
    """Put layers, by hook name, under the hooks that a module declares with `use_kernelized_func`."""

    hooks: dict[str, Layer]

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(self.hooks.values())

    def fits(self, module: nn.Module) -> bool:
        return True

    def prepare(self, module: nn.Module) -> Callable[[], None]:
        current = vars(module).get("_kernel_funcs", {})
        if missing := [name for name in self.hooks if name not in current]:
            raise RuntimeError(
                f"{type(module).__name__} has no kernel hook {missing[0]!r}; transformers adds its hooks only if it "
                f"finds a version of `kernels` that it supports. Run `{PIP_COMMAND}`"
            )
        overlay = HookOverlay(getattr(current, "own", current))
        overlay.update(current.items())
        overlay.update({name: kernelized_hook(current[name], layer) for name, layer in self.hooks.items()})
        return lambda: vars(module).update(_kernel_funcs=overlay)

    @staticmethod
    def undo(module: nn.Module) -> None:
        if (own := getattr(vars(module).get("_kernel_funcs"), "own", None)) is not None:
            vars(module)["_kernel_funcs"] = own


class ForwardGuard(dict[str, nn.Module]):
    """The `_kernel_funcs` of an empty submodule, which keeps gattn's forward on a parent whose class has a kernel hook.

    `kernels.kernelize` resets that parent's forward, by its class alone, and then asks its submodules for `values()`.
    So this puts gattn's forward back, and keeps the one that the user's mappings gave for `unkernelize`.
    """

    def __init__(self, parent: nn.Module, layer: Layer, yields: bool) -> None:
        super().__init__()
        self.parent, self.layer, self.yields = parent, layer, yields

    def values(self) -> Any:
        state = vars(self.parent)
        forward = state.get("forward")
        if self.yields and is_mapped(self.parent):
            state[DISPLACED_FORWARD] = forward
        elif forward is None or (isinstance(forward, MethodType) and forward.__func__ is not self.layer.forward):
            state[DISPLACED_FORWARD], state["forward"] = forward, MethodType(self.layer.forward, self.parent)
        return super().values()


def has_stock_forward(cls: type[nn.Module]) -> bool:
    """Through all its decorators."""
    function: Any = cls.forward
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(STOCK_SOURCES):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def is_mapped(module: nn.Module) -> bool:
    """Whether the `kernels` library has given it a forward from the user's mappings."""
    bound = getattr(getattr(module, forward_attribute(module)), "__func__", type(module).forward)
    is_ours = bound.__module__.startswith(f"{__package__}.")
    return "_kernel_repo" in vars(module) and bound is not type(module).forward and not is_ours


@dataclass(frozen=True)
class ReplaceForward:
    """Replace a module's whole forward."""

    layer: Layer
    supports: Callable[[nn.Module], bool] = lambda module: True
    # For a layer that is no part of its family's method. It gives way to the user's mappings, earlier or later.
    yields: bool = False

    @property
    def layers(self) -> tuple[Layer, ...]:
        return (self.layer,)

    def fits(self, module: nn.Module) -> bool:
        """A forward that someone wrote for a subclass, or patched onto the class or the module, is not ours to drop."""
        if not has_stock_forward(type(module)):
            return False
        bound = getattr(getattr(module, forward_attribute(module)), "__func__", None)
        mapped = is_mapped(module) and not self.yields
        return (mapped or bound in (type(module).forward, self.layer.forward)) and self.supports(module)

    def prepare(self, module: nn.Module) -> Callable[[], None]:
        # A stand-in takes the hook, since the real class is shared with every other model.
        stand_in = kernelized(stand_in_for(self.layer, self.layer.__name__), self.layer)
        forward = MethodType(vars(stand_in)["forward"].__func__, module)

        def apply() -> None:
            state, attribute = vars(module), forward_attribute(module)
            if attribute != INNER_FORWARD:
                state.pop(INNER_FORWARD, None)  # one that a pickle left would make this forward look like a wrapper
            state.setdefault(DISPLACED_FORWARD, state.get(attribute))
            state[attribute] = forward
            state[REPLICATE_METHOD] = MethodType(_replicate_for_data_parallel, module)
            if hasattr(type(module), "kernel_layer_name"):
                guard = nn.Module().train(module.training)
                vars(guard)["_kernel_funcs"] = ForwardGuard(module, self.layer, self.yields)
                module.add_module(GUARD, guard)

        return apply

    @staticmethod
    def undo(module: nn.Module) -> None:
        state, attribute = vars(module), forward_attribute(module)
        if DISPLACED_FORWARD not in state:
            return
        state.pop(REPLICATE_METHOD, None)
        if hasattr(module, GUARD):
            # The library's reset drops accelerate's wrapper, and the guard then took its place.
            if getattr(state.get("forward"), "__func__", None) is getattr(module, GUARD)._kernel_funcs.layer.forward:
                del state["forward"]
            delattr(module, GUARD)
        if (displaced := state.pop(DISPLACED_FORWARD)) is not None:
            state[attribute] = displaced
        elif attribute == "forward":
            state.pop(attribute, None)
        else:
            state[attribute] = MethodType(type(module).forward, module)


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's `__dict__`, whose methods would go on using the original's weights."""
    replica = getattr(type(module), REPLICATE_METHOD)(module)
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            vars(replica)[name] = MethodType(value.__func__, replica)
    return replica


def forward_attribute(module: nn.Module) -> str:
    """The attribute that holds the module's own forward, inside any wrapper of `WrapForward`'s or accelerate's."""
    return INNER_FORWARD if is_wrapped(module) else _outer_attribute(module)


def _outer_attribute(module: nn.Module) -> str:
    """Under a device_map, `forward` is accelerate's wrapper, which moves the weights and then calls `_old_forward`."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


@dataclass(frozen=True)
class WrapForward:
    """Run `wrapper(module, forward, args, kwargs)` in place of whichever forward a module has.

    A hook would not do, since callers such as PEFT run `forward` directly.
    """

    wrapper: Callable[..., Any]
    layers = ()

    def fits(self, module: nn.Module) -> bool:
        return True

    def prepare(self, module: nn.Module) -> Callable[[], None]:
        wrapper = self.wrapper

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return wrapper(self, getattr(self, INNER_FORWARD), args, kwargs)

        vars(forward)["__wrapped__"] = type(module).forward  # `Trainer` reads its signature

        def apply() -> None:
            state, attribute = vars(module), _outer_attribute(module)
            if not is_wrapped(module):
                state[INNER_FORWARD] = getattr(module, attribute)
                state[attribute] = MethodType(forward, module)
                state[REPLICATE_METHOD] = MethodType(_replicate_for_data_parallel, module)

        return apply

    @staticmethod
    def undo(module: nn.Module) -> None:
        state, attribute = vars(module), _outer_attribute(module)
        if (inner := state.pop(INNER_FORWARD, None)) is not None:
            state.pop(REPLICATE_METHOD, None)
            state[attribute] = inner
            if attribute == "forward" and getattr(inner, "__func__", None) is type(module).forward:
                del state[attribute]


def is_wrapped(module: nn.Module) -> bool:
    """A pickle turns the wrapper back into the class's forward, and leaves the inner one behind."""
    outer = getattr(module, _outer_attribute(module))
    return hasattr(module, INNER_FORWARD) and getattr(outer, "__func__", None) is not type(module).forward


@dataclass(frozen=True)
class AddPreHook:
    """Run `hook(module, args, kwargs)` before a module's forward, and any `after(module, args, kwargs, output)`."""

    hook: Callable[..., Any]
    after: Callable[..., Any] | None = None
    layers = ()

    def fits(self, module: nn.Module) -> bool:
        return True

    def prepare(self, module: nn.Module) -> Callable[[], None]:
        def apply() -> None:
            handles = vars(module).setdefault("_gattn_pre_hooks", {})
            if self.hook.__name__ not in handles:
                handles[self.hook.__name__] = module.register_forward_pre_hook(self.hook, with_kwargs=True)
                if self.after is not None:
                    handles[self.after.__name__] = module.register_forward_hook(self.after, with_kwargs=True)

        return apply

    @staticmethod
    def undo(module: nn.Module) -> None:
        for handle in vars(module).pop("_gattn_pre_hooks", {}).values():
            handle.remove()


@dataclass(frozen=True)
class SetAttribute:
    name: str
    value: Any
    supports: Callable[[nn.Module], bool] = lambda module: True
    layers = ()

    def fits(self, module: nn.Module) -> bool:
        """A value that someone else gave it is not ours to drop."""
        return (self.name in _own_attributes(module) or not hasattr(module, self.name)) and self.supports(module)

    def prepare(self, module: nn.Module) -> Callable[[], None]:
        new = {self.name: self.value}
        return lambda: vars(module).update(new, _gattn_attributes=_own_attributes(module) | new)

    @staticmethod
    def undo(module: nn.Module) -> None:
        for name in _own_attributes(module):
            del vars(module)[name]
        vars(module).pop("_gattn_attributes", None)


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that `SetAttribute` set, and that nobody has replaced since. An older pickle has only their names."""
    state = vars(module)
    given = state.get("_gattn_attributes", {})
    return {name: state[name] for name in given if name in state and (type(given) is set or state[name] is given[name])}


# `prepare` makes every check and changes nothing; what it returns makes the change and can't fail.
Swap = ReplaceHooks | ReplaceForward | WrapForward | AddPreHook | SetAttribute
