"""The calls on which a stock twin and a kernelized one must give the same results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..packing.refusals import stock_part
from ..swaps import is_wrapped

Results = dict[str, Tensor]
Trial = Callable[[Any], Results]

# ‖ours − stock‖ / ‖stock‖. fp32's rounding comes to a few millionths.
TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3
LENGTH, PADDING = 23, 4
TWO_CHUNKS = 71  # of the delta rule's 64 tokens


def trials(family: str) -> dict[str, Trial]:
    from transformers import DynamicCache, StaticCache

    def recording_cache(config: Any) -> Any:
        cache = DynamicCache(config=config)
        cache.activate_past_recording(recurrent_states_to_keep=2)
        return cache

    is_delta_rule = family in ("kda", "gdn")
    common: dict[str, Trial] = {
        "a padded batch": _padded_training,
        "a checkpointed step": partial(_checkpointed_training, length=TWO_CHUNKS if is_delta_rule else LENGTH),
        "decoding": partial(_decoding, new_cache=DynamicCache),
        "decoding with a static cache": partial(_decoding, new_cache=partial(StaticCache, max_cache_len=LENGTH + 3)),
    }
    if is_delta_rule:
        common["assisted decoding"] = partial(_decoding, new_cache=recording_cache)
    return common | {"a packed batch": _packed_prefill}


def difference(actual: Results, expected: Results) -> str | None:
    # A gradient that cancels to zero is all rounding, so none counts as much smaller than the typical one.
    floor = 0.01 * torch.stack([x.norm() for x in expected.values()]).median()
    for name in dict.fromkeys([*expected, *actual]):
        if name not in actual or name not in expected or actual[name].shape != expected[name].shape:
            return f"its {name} is missing or has another shape"
        error, size = (actual[name] - expected[name]).norm(), expected[name].norm().maximum(floor)
        if not error <= (TOLERANCE if name == "output" else GRADIENT_TOLERANCE) * size:
            return f"its {name} is off by {error / size:.1e}"
    return None


def _tokens(rows: int, length: int) -> Tensor:
    """All tokens differ: without RoPE, the keys of a repeated token would tie."""
    return torch.randperm(rows * length, generator=torch.Generator().manual_seed(1)).view(rows, length)


def _padding_mask() -> Tensor:
    return (torch.arange(LENGTH) >= torch.tensor([[0], [PADDING]])).long()


def _with_gradients(twin: Any, output: Tensor) -> Results:
    """A module's gradients are concatenated: a small one whose sums mostly cancel has no useful relative error."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2), dtype=output.dtype)
    twin.zero_grad()
    output.backward(weights)
    results = {"output": output.detach()}
    for path, module in twin.named_modules():
        if gradients := [x.grad.flatten() for x in module.parameters(recurse=False) if x.grad is not None]:
            results[f"gradient for {path}"] = torch.cat(gradients)
    return results


def _padded_training(twin: Any) -> Results:
    mask = _padding_mask()
    output = twin.train()(_tokens(2, LENGTH), attention_mask=mask, use_cache=False).last_hidden_state
    return _with_gradients(twin, output[mask > 0])


def _checkpointed_training(twin: Any, length: int) -> Results:
    twin.train().activation_checkpointing_enable({"use_reentrant": False})
    results = _with_gradients(twin, twin(_tokens(1, length), use_cache=False).last_hidden_state)
    twin.activation_checkpointing_disable()
    return results


@torch.no_grad()
def _decoding(twin: Any, new_cache: Callable[..., Any]) -> Results:
    """A prompt fed in two calls, and then three decode steps."""
    ids, mask, cache, outputs = _tokens(2, LENGTH), _padding_mask(), new_cache(config=twin.config), []
    ends = [0, 13, *range(LENGTH - 3, LENGTH + 1)]
    for start, end in zip(ends, ends[1:], strict=False):
        output = twin.eval()(ids[:, start:end], attention_mask=mask[:, :end], cache=cache, use_cache=True)
        outputs.append(output.last_hidden_state)
    return {"output": torch.cat(outputs, 1)[mask > 0]}


@torch.no_grad()
def _packed_prefill(twin: Any) -> Results:
    """A model that does not keep the documents apart, such as the stock one, runs them one by one."""
    ids, lengths = _tokens(1, LENGTH), [9, LENGTH - 9]
    if not is_wrapped(twin) or stock_part(twin):
        outputs = [twin.eval()(document, use_cache=False).last_hidden_state for document in ids.split(lengths, 1)]
        return {"output": torch.cat(outputs, 1)}
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {"output": twin.eval()(ids, position_ids=positions, use_cache=False).last_hidden_state}
