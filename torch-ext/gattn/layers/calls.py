"""What transformers does around a stock `forward`, and a replacement must do too."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias, TypeGuard

import torch
from torch import Tensor

Forward: TypeAlias = Callable[..., Any]
Inputs: TypeAlias = dict[str, Any]  # a forward's arguments, by name

# The ops' options that change a result, and that no layer passes on.
OP_KEYWORDS = {
    *("scale", "residual", "block_table", "ssm_state_indices", "num_accepted_tokens"),
    *("initial_state", "output_final_state", "inplace_final_state", "return_intermediate_states"),
    *("state_v_first", "transpose_state_layout", "use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel"),
    *("allow_neg_eigval", "use_gate_in_kernel", "A_log", "dt_bias", "lower_bound", "state_positions"),
}


def rename_past_key_values(inputs: Inputs) -> None:
    """That is the deprecated name of the `cache` argument."""
    if "past_key_values" in inputs:
        warn("`past_key_values` is deprecated in transformers: pass `cache`", FutureWarning)
        given = inputs.pop("past_key_values")
        if inputs.get("cache") is None:
            inputs["cache"] = given


def accepts_past_key_values(forward: Forward) -> Forward:
    @wraps(forward)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        rename_past_key_values(kwargs)
        return forward(self, *args, **kwargs)

    return wrapped


def is_causal(config: Any, inputs: Inputs) -> bool:
    return inputs.get("is_causal", getattr(config, "is_causal", None)) in (None, True)


def is_2d(mask: Any) -> TypeGuard[Tensor]:
    """Whether an `attention_mask` has a value for each token, rather than being dense, a dict or None."""
    return isinstance(mask, Tensor) and mask.ndim == 2


def has_plain_mask(config: Any, mask: Any, inputs: Inputs) -> bool:
    """Whether the layers' masks follow from causality and padding alone."""
    return is_causal(config, inputs) and (mask is None or is_2d(mask))


def has_past(cache: Any) -> bool:
    """Whether the cache may hold tokens. A static one counts them on the device, where it would take a sync to ask."""
    return cache is not None and (cache.is_compileable or cached_length(cache) > 0)


def is_checkpointed(module: Any) -> bool:
    return module.gradient_checkpointing and module.training and torch.is_grad_enabled()


def cached_length(cache: Any) -> int:
    """The tokens in a dynamic cache. A linear attention layer counts them on the device, so another layer is asked."""
    if cache is None:
        return 0
    for layer in cache.layers:
        if not isinstance(length := layer.get_seq_length(), Tensor):
            return length
    return int(cache.get_seq_length())


def in_graph(x: Tensor) -> bool:
    """Whether the call is being compiled or captured, so that it can't sync."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def is_few(tokens: int, most: int) -> bool:
    """Sizes that vary in a compiled graph count as many, so that they add no graph."""
    if torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(tokens <= most)
    return tokens <= most


def can_sync(x: Tensor) -> bool:
    """Whether x has values, and the host may read them."""
    from transformers.utils.import_utils import is_tracing

    return not (is_tracing(x) or x.is_meta)


def refuse_op_keywords(kwargs: dict[str, Any]) -> None:
    """A layer ignores the keywords that a model passes down for its other layers, but never one of the ops' own."""
    if kwargs.get("cp_context") is not None:
        raise TypeError("cp_context is not supported by a layer alone, or in a pickle: call gattn.kernelize(model)")
    for name in kwargs:
        if name in OP_KEYWORDS and kwargs[name] is not None and kwargs[name] is not False:
            raise TypeError(
                f"{name} is not supported by gattn's layers and kernelized models: "
                "build on the ops that take it, such as gattn.chunk_kda"
            )


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(message, category, stacklevel=3)
