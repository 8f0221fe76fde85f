"""Layers for hyper-connection modules, and `mix_and_collapse`, which fuses one with the residual mix before it.

Streams are [..., n, D]. The layers read the parameters and settings of the transformers modules by their names there.
"""

from typing import Any

from torch import Tensor, nn

from ...ops.hc import hc_head, hc_post, hc_post_pre, hc_pre
from ...ops.hc.arguments import FEWEST_STREAMS, MOST_STREAMS
from ..hooks import bound_forward, is_watched


class Mix:
    """A pending `hc_post`: the attention's or the MLP's output, the streams that it goes into, and the gates.

    It is not a tuple or a dataclass, since FSDP2 would look inside those and cast the gates and the residual.
    """

    def __init__(self, y: Tensor, streams: Tensor, post: Tensor, comb: Tensor | None = None) -> None:
        self.y, self.streams, self.post, self.comb = y, streams, post, comb

    def run(self) -> Tensor:
        return hc_post(self.y, self.streams, self.post, self.comb)


class Residual:
    """Streams on their way out of a module, hidden from FSDP2 as in `Mix`."""

    def __init__(self, streams: Tensor) -> None:
        self.streams = streams


# Streams. Or, from `mix_and_collapse`, the streams as the module's hooks left them, and the mix that is still to run.
ConnectionInput = Tensor | tuple[Tensor, Mix]


def has_supported_streams(module: nn.Module) -> bool:
    return all(
        FEWEST_STREAMS <= getattr(child, "hc_mult", FEWEST_STREAMS) <= MOST_STREAMS for child in module.modules()
    )


class ManifoldHyperConnection(nn.Module):
    """The hyper-connection of DeepSeek V4 and GLM-5 Next. Returns `(post, comb, collapsed)`."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_streams: ConnectionInput) -> tuple[Any, ...]:
        return _connect(self, hidden_streams, sinkhorn_iters=max(self.hc_sinkhorn_iters, 1))  # stock runs one for 0


class IndependentHyperConnection(nn.Module):
    """The hyper-connection of HY V4, whose streams don't mix with each other. Returns `(post, collapsed)`."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_streams: ConnectionInput) -> tuple[Any, ...]:
        return _connect(self, hidden_streams, post_scale=self.hc_post_magnitude, post_eps=self.hc_eps)


class HyperHead(nn.Module):
    """The last collapse of the streams in DeepSeek V4 and HY V4."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, x: Tensor) -> Tensor:
        norm_eps = self.input_norm.variance_epsilon
        return hc_head(x, self.hc_fn, self.hc_scale, self.hc_base, norm_eps=norm_eps, eps=self.eps)


def _connect(module: Any, given: ConnectionInput, **options: Any) -> tuple[Any, ...]:
    parameters = (module.fn, module.scale, module.base)
    options.update(norm_eps=module.input_norm.variance_epsilon, eps=module.hc_eps)
    if isinstance(given, Tensor):
        return tuple(result for result in hc_pre(given, *parameters, **options) if result is not None)
    x, mix = given
    if x.dtype == mix.streams.dtype:
        mixed, *results = hc_post_pre(mix.y, x, mix.post, mix.comb, *parameters, **options)
    else:  # FSDP2 has cast this module's input. The stock layer's residual bypasses that cast, so ours must too
        mixed = mix.run()
        results = list(hc_pre(mixed.to(x.dtype), *parameters, **options))
    return Residual(mixed), *(result for result in results if result is not None)


def mix_and_collapse(connection: nn.Module, mix: Mix) -> tuple[Tensor, ...]:
    """The streams after `mix`, followed by what `connection` returns for them.

    The fused op runs inside the call of `connection`, as only there are its weights unsharded and on the device.
    That call then has other arguments and results than the stock one, so it is made only if nothing else can see it.
    """
    if _runs_our_forward(connection) and not is_watched(connection):
        residual, *results = connection((mix.streams, mix))
        return residual.streams, *results
    mixed = mix.run()
    return mixed, *connection(mixed)


def _runs_our_forward(module: nn.Module) -> bool:
    forward = bound_forward(module)
    return forward is ManifoldHyperConnection.forward or forward is IndependentHyperConnection.forward
