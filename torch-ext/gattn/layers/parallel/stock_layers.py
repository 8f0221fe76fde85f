"""The layers that mix tokens and that gattn otherwise leaves stock: dense attention, and Qwen4's own kinds.

They are wrapped at a model's first sharded call, so that no other use of the model pays for it.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..calls import Forward, Inputs
from ..dsa.refusals import unsupported_reason
from ..hooks import bound_forward
from ..packing.masks import DENSE
from ..packing.offsets import ROW_LENGTH
from ..swaps import WrapForward, is_wrapped
from .attention import attend_across_ranks, select_blocks
from .sharding import SHARD

# Among transformers' attention functions. With "flash" in its name, a layer builds no dense mask for it.
IMPLEMENTATION = "gattn_sharded_flash"
OWN_MODULES = __name__.rsplit(".", 2)[0] + "."


def prepare_layers(model: Any, inputs: Inputs) -> None:
    """Wrap those layers, or raise with none wrapped if any other can't take a shard."""
    wrappers: dict[nn.Module, Any] = {}
    for kind, layer in zip(model.config.layer_types, model.layers, strict=False):
        attention = _first_named(layer, "Attention", "GatedDeltaNet")
        if kind != "linear_attention" and (reason := unsupported_reason(attention, inputs)):
            raise ValueError(f"under context parallelism, {reason.replace('sparse attention', 'attention')}")
        block_indexer = _first_named(attention, "QSAIndexer")
        if _is_stock(attention) and (kind in DENSE or block_indexer is not None):
            wrappers |= {attention: _with_sharded_attention, block_indexer: _with_gathered_keys}
        elif not all(map(_is_ours, _named(attention, "Attention", "GatedDeltaNet", "Compressor", "Indexer"))):
            raise ValueError(
                f"context parallelism can't use a stock or patched {type(attention).__name__}, or parts of one: "
                "call gattn.kernelize on the whole model, with no `families`"
            )
        wrappers[_first_named(layer, "PLELayer")] = _with_halo
    for module, wrapper in wrappers.items():
        if module is not None and not is_wrapped(module):
            WrapForward(wrapper).prepare(module)()


def _named(parent: nn.Module, *suffixes: str) -> Iterator[nn.Module]:
    """Modules are found by their classes, since activation checkpointing may have put wrappers in their places."""
    return (module for module in parent.modules() if type(module).__name__.endswith(suffixes))


def _first_named(parent: nn.Module, *suffixes: str) -> Any:
    return next(_named(parent, *suffixes), None)


def _is_stock(module: nn.Module) -> bool:
    return bound_forward(module) is type(module).forward


def _is_ours(module: nn.Module) -> bool:
    return getattr(bound_forward(module), "__module__", "").startswith(OWN_MODULES)


def _with_sharded_attention(attention: Any, forward: Forward, args: tuple[Any, ...], kwargs: Inputs) -> Any:
    """Run the stock forward on a shallow copy whose config names gattn's attention function."""
    if SHARD not in kwargs:
        return forward(*args, **kwargs)
    from transformers import AttentionInterface  # torch 2.11 can't trace this, so other calls must not reach it

    AttentionInterface.register(IMPLEMENTATION, _attention_function)
    stand_in = object.__new__(type(attention))
    vars(stand_in).update(vars(attention), config=SimpleNamespace(_attn_implementation=IMPLEMENTATION, was_used=False))
    output = type(attention).forward(stand_in, *args, **kwargs)
    if not stand_in.config.was_used:
        raise RuntimeError(f"context parallelism can't use {type(attention).__name__}: it calls no attention function")
    return output


def _attention_function(
    attention: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    attention.config.was_used = True
    q, k, v = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))
    window, indices = kwargs.get("sliding_window"), kwargs.get("indices")
    return attend_across_ranks(kwargs[SHARD], q, k, v, kwargs["scaling"], window, indices), None


def _with_gathered_keys(indexer: Any, forward: Forward, args: tuple[Any, ...], kwargs: Inputs) -> Any:
    if SHARD not in kwargs:
        return forward(*args, **kwargs)
    inputs = (kwargs[name] for name in (SHARD, "hidden_states", "position_embeddings", "attention_mask"))
    return select_blocks(indexer, *inputs)


def _with_halo(ple: Any, forward: Forward, args: tuple[Any, ...], kwargs: Inputs) -> Any:
    """Qwen4's per-layer embeddings read a few earlier tokens, through their n-grams and then their convolution."""
    if SHARD not in kwargs:
        return forward(*args, **kwargs)
    (hidden_states, ids, cache), shard, mask = args, kwargs[SHARD], kwargs["conv_mask"]
    size = ple.short_conv_state_len + ple.ple_embedding.context_len
    numbers = shard.with_halo(torch.searchsorted(shard.documents.offsets, shard.tokens, right=True)[None], size)
    starts = numbers[0].diff(prepend=numbers[0, :1]) != 0
    starts[:: size + shard.run_length] = True
    offsets = torch.nn.functional.pad(starts, (0, 1), value=True).nonzero()[:, 0]
    packing = {"seq_idx": starts.cumsum(0)[None], "cu_seq_lens_q": offsets, ROW_LENGTH: len(starts)}
    mask = None if mask is None else shard.with_halo(mask.long(), size).bool()
    inputs = shard.with_halo(hidden_states, size), shard.with_halo(ids, size), cache
    return shard.without_halo(forward(*inputs, **kwargs | packing | {"conv_mask": mask}), size)
