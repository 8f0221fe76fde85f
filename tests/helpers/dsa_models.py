"""Tiny models whose indexers keep only a few keys, and their comparison with the stock ones."""

import contextlib

import pytest
import torch
from torch import nn
from transformers.masking_utils import build_selection_mask

from helpers.support import DEVICE, gattn
from helpers.tiny_models import TOLERANCE, assert_same_gradients, error, gradients, tiny_model, tokens

# With many heads, few scores are exactly zero. The stock top-k breaks ties among those in its own way.
SMALL_TOPK = {"index_topk": 4, "index_n_heads": 16}
SETTINGS = {
    "deepseek_v32": SMALL_TOPK,
    "glm_moe_dsa": SMALL_TOPK,
    "hy_v4": SMALL_TOPK,
    "hy_v4_vl": SMALL_TOPK,
    "dots3_note": SMALL_TOPK,
    "glm5_next": SMALL_TOPK
    | {"layer_types": ["indexed_attention"] * 2, "indexer_types": ["full", "shared"], "index_kpool": 2},
    "deepseek_v4": SMALL_TOPK
    | {
        "index_topk": 2,
        "sliding_window": 3,
        "partial_rotary_factor": 0.5,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3},
    },
    "axk2": SMALL_TOPK,
    "mistral_large4": SMALL_TOPK | {"no_rope_layers": [1, 0]},
}
LENGTH = 24 if DEVICE == "cuda" else 9

every_model = pytest.mark.parametrize("name", SETTINGS)


def every_model_but_on_the_cpu_only(*chosen, thorough=()):
    marks = dict.fromkeys(SETTINGS, pytest.mark.gpu) | dict.fromkeys(chosen, ())
    marks |= dict.fromkeys(thorough, pytest.mark.thorough)
    return pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in marks.items()])


def dsa_model(name="deepseek_v32", **options):
    """What starts as zeros or ones is drawn at random, so that leaving it out would show."""
    model, generator = tiny_model(name, **SETTINGS[name] | options), torch.Generator().manual_seed(2)
    for key, parameter in model.named_parameters():
        if "self_attn" in key and parameter.numel() > 1 and parameter.min() == parameter.max():
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model


def stock_and_kernelized(name="deepseek_v32", **options):
    stock, model = dsa_model(name, **options), dsa_model(name, **options)
    gattn.kernelize(model, families=["dsa"])
    return stock, model


def indexers(model):
    return [module for path, module in model.named_modules() if path.endswith(".indexer")]


def first_attention(model):
    return model.get_decoder().layers[0].self_attn


def as_sets(indices):
    return build_selection_mask(indices, 512)


@contextlib.contextmanager
def same_topk_indices(model, *followers):
    """Run `model`, and then the followers, whose top-k indices are replaced with its own.

    A rounding error in an earlier layer may swap two keys that nearly tie, which would change a token's whole result.
    So the indices are compared here, where only a few may differ.
    """
    made, differing, total = [], [], []

    def record(module, args, output):
        made.append(output if torch.is_tensor(output) else output.indices)

    def follow(recorded):
        def replace(module, args, own):
            indices = next(recorded)
            differing.append((as_sets(own) != as_sets(indices)).sum())
            total.append(as_sets(own).sum() + as_sets(indices).sum())
            return indices

        return replace

    with contextlib.ExitStack() as hooks:
        for each, hook in [(model, record), *((follower, follow(iter(made))) for follower in followers)]:
            for indexer in indexers(each):
                hooks.enter_context(indexer.register_forward_hook(hook))
        yield
    assert sum(differing) <= 0.04 * sum(total) and sum(total) > 0


def batch(padding=None, length=LENGTH):
    """One row, or two of which the second is padded."""
    if padding is None:
        return {"input_ids": tokens(1, length)}
    mask = torch.ones(2, length, dtype=torch.long, device=DEVICE)
    mask[1, {"left": slice(3), "right": slice(-3, None), "holes": slice(0, None, 4)}[padding]] = 0
    return {"input_ids": tokens(2, length) * mask, "attention_mask": mask}


def real_logits(output, inputs):
    return output.logits[inputs["input_ids"] > 0]


def train_step(model, inputs=None):
    """The logits of the tokens that are not padding, and the gradients of a loss that they all add to."""
    inputs = inputs or batch()
    logits = real_logits(model.train()(**inputs, use_cache=False), inputs)
    nn.functional.cross_entropy(logits.float(), tokens(2, len(logits))[1]).backward()
    found = gradients(model).items()
    return logits, {key.removeprefix("_orig_mod."): getattr(grad, "full_tensor", grad.clone)() for key, grad in found}


def assert_same_step(actual, expected):
    assert error(actual[0], expected[0]) < TOLERANCE
    # The queries' and the keys' terms of a learned frequency's gradient mostly cancel, so in tf32 it has no useful
    # relative error. `test_the_cpu_runs_the_reference` holds it.
    assert_same_gradients(*({k: x for k, x in step[1].items() if "rotary_emb" not in k} for step in (actual, expected)))


def check_training(stock, model, inputs=None):
    with same_topk_indices(model, stock):
        assert_same_step(train_step(model, inputs), train_step(stock, inputs))


@torch.no_grad()
def check_logits(stock, model, inputs=None, **options):
    inputs = inputs or batch()
    with same_topk_indices(model, stock):
        assert error(*(real_logits(each(**inputs, **options), inputs) for each in (model, stock))) < TOLERANCE
