"""Stock transformers models with fla under their kernel hooks, or with no peer at all."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn

from .contenders import delta_op


@contextmanager
def peers_hidden() -> Iterator[None]:
    """For importing a model's code, which would otherwise call these packages in place of its own functions."""
    packages = ("fla", "causal_conv1d")
    imported = {name: sys.modules[name] for name in packages if name in sys.modules}
    hidden: Any = dict.fromkeys(packages)
    sys.modules.update(hidden)
    yield
    for name in packages:
        del sys.modules[name]
    sys.modules.update(imported)


def use_fla(model: nn.Module, family: str, only_delta_rule: bool = False) -> None:
    """Put fla under all the hooks that transformers has for it. Merely installed, it gets only the delta rule's."""
    from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    def delta_rule(op: Any) -> Any:
        names = ("g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel")
        return lambda _, q, k, v, **given: op(q, k, v, **{name: given[name] for name in names})

    def convolve(_: Any, x: Tensor, weight: Tensor, bias: Tensor, activation: str, **others: Any) -> Tensor:
        return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT

    def update(_: Any, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
        return causal_conv1d_update(x.mT, state, weight=weight, bias=bias, activation=activation)[0].mT

    def norm(module: Any, x: Tensor, gate: Tensor) -> Tensor:
        return rms_norm_gated(x, gate, module.weight, None, module.activation, eps=module.variance_epsilon)

    forwards = {f"{form}_{family}": delta_rule(delta_op("fla", form, family)) for form in ("chunk", "fused_recurrent")}
    if not only_delta_rule:
        forwards |= {"causal_conv1d_fn": convolve, "causal_conv1d_update": update, "RMSNormGated": norm}
    for module in model.modules():
        for hook in (module, *getattr(module, "_kernel_funcs", {}).values()):
            if forward := forwards.get(getattr(hook, "kernel_layer_name", "")):
                hook.forward = MethodType(forward, hook)
