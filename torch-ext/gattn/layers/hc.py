"""Layers for hyper-connection modules, and the step of a decoder layer that runs one fused with the mix before it.

Streams are [..., n, D]. The layers read the parameters and settings of the transformers modules by their names there.
"""

from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..ops.hc import hc_head, hc_post, hc_post_pre, hc_pre
from .swaps import forward_slot

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# These packages' hooks bring in a module's weights, and take arguments and results of any structure.
WEIGHT_MOVERS = ("accelerate.", "torch.distributed.fsdp.")


class BlockOutput:
    """What attention or the MLP gave, with the weights that mix it into the streams.

    It is no tuple or dataclass, since FSDP2 would look inside those and round the fp32 weights to its `param_dtype`.
    """

    def __init__(self, y: Tensor, post: Tensor, comb: Tensor | None = None) -> None:
        self.y, self.post, self.comb = y, post, comb

    def mixed_into(self, streams: Tensor) -> Tensor:
        return hc_post(self.y, streams, self.post, self.comb)


# Streams, or from `mix_and_collapse`, streams and the block output that is still to be mixed into them.
Streams = Tensor | tuple[Tensor, BlockOutput]


class ManifoldHyperConnection(nn.Module):
    """The hyper-connection of DeepSeek V4 and GLM-5 Next. Returns `(post, comb, collapsed)`."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_streams: Streams) -> tuple[Tensor, ...]:
        return _connect(self, hidden_streams, sinkhorn_iters=self.hc_sinkhorn_iters)


class IndependentHyperConnection(nn.Module):
    """The hyper-connection of HY V4, whose streams don't mix with each other. Returns `(post, collapsed)`."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_streams: Streams) -> tuple[Tensor, ...]:
        return _connect(self, hidden_streams, post_scale=self.hc_post_magnitude, post_eps=self.hc_eps)


class HyperHead(nn.Module):
    """The last collapse of the streams in DeepSeek V4 and HY V4."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, x: Tensor) -> Tensor:
        norm_eps = self.input_norm.variance_epsilon
        return hc_head(x, self.hc_fn, self.hc_scale, self.hc_base, norm_eps=norm_eps, eps=self.eps)


def _connect(module: Any, streams: Streams, **options: Any) -> tuple[Tensor, ...]:
    parameters = (module.fn, module.scale, module.base)
    options.update(norm_eps=module.input_norm.variance_epsilon, eps=module.hc_eps)
    results: tuple[Tensor | None, ...]
    if isinstance(streams, Tensor):
        results = hc_pre(streams, *parameters, **options)
    else:
        x, block = streams
        results = hc_post_pre(block.y, x, block.post, block.comb, *parameters, **options)
    return tuple(result for result in results if result is not None)


def mix_and_collapse(connection: nn.Module, streams: Tensor, block: BlockOutput) -> tuple[Tensor, ...]:
    """The streams with `block` mixed in, followed by what `connection` returns for them.

    The fused op runs inside the call of `connection`, as only there are its weights sure to be whole and on the device.
    That call then has other arguments and results than the stock one, so it is made only if nothing else can see it.
    """
    if _runs_our_forward(connection) and not _is_watched(connection):
        mixed, *results = connection((streams, block))
        # FSDP2 may have cast the module's input or results, but the residual keeps its type.
        return mixed.to(streams.dtype), *results
    mixed = block.mixed_into(streams)
    return mixed, *connection(mixed)


def _runs_our_forward(module: nn.Module) -> bool:
    forward = getattr(module, forward_slot(module))
    # A wrapper, such as PEFT's, may answer with the attributes of the module inside it.
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    return forward.__func__ is ManifoldHyperConnection.forward or forward.__func__ is IndependentHyperConnection.forward


def _is_watched(module: nn.Module) -> bool:
    hooks = [module._hf_hook] if hasattr(module, "_hf_hook") else []
    for table in HOOK_TABLES:
        hooks += [*getattr(module, table).values(), *getattr(torch_module, f"_global{table}").values()]
    return any(not str(getattr(hook, "__module__", None)).startswith(WEIGHT_MOVERS) for hook in hooks)
