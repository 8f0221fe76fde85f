"""Packed batches in each of the forms that collators give them, and what their documents give alone."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from helpers.dsa_models import SETTINGS, dsa_model, indexers
from helpers.support import DEVICE, gattn
from helpers.tiny_models import GDN_DESIGNS, GDN_MODELS, KDA_MODELS, offsets_of, positions_of, tiny_model, tokens

MODELS = list(dict.fromkeys([*KDA_MODELS, *SETTINGS, *GDN_MODELS]))
REPEATED_DESIGNS = set(GDN_MODELS) - set(GDN_DESIGNS)
every_design = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.thorough) if name in REPEATED_DESIGNS else name for name in MODELS]
)
# Those with layers of two kinds get one of each.
MIXED = {
    "glm5_next": {"layer_types": ["linear_attention", "indexed_attention"], "indexer_types": ["full", "full"]},
    # As in the released model, its windowed layers have no indexer, and widths of their own.
    "dots3_note": {
        "layer_types": ["indexed_attention", "sliding_attention"],
        "sliding_window": 3,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 16,
        "swa_head_dim": 24,
        "swa_qk_nope_head_dim": 16,
        "swa_v_head_dim": 8,
    },
    # Their indexers stay stock. On a GPU they keep every key, since rounding could swap two that nearly tie.
    **{name: {"indexer_budget": 4} for name in ("qwen4", "qwen4_moe", "qwen4_exp") if DEVICE == "cpu"},
}


def mixed_model(name, **options):
    return (dsa_model if name in SETTINGS else tiny_model)(name, **MIXED.get(name, {}) | options)


def kernelized_model(name, families=None, **options):
    model = mixed_model(name, **options)
    gattn.kernelize(model, families=families)
    return model


def gives_losses(model):
    """Qwen4's indexers stay stock, and so have no loss."""
    return bool(indexers(model)) and not model.config.model_type.startswith("qwen4")


class Packed(NamedTuple):
    """Rows of documents. A negative length is that much padding."""

    rows: list[list[int]]

    @property
    def numbers(self):
        """[B, T]: each token's document, from 1 through the whole batch, and 0 for padding."""
        count, flat = 0, []
        for length in sum(self.rows, []):
            count += length > 0
            flat += [count * (length > 0)] * abs(length)
        return torch.tensor(flat, device=DEVICE).view(len(self.rows), -1)

    @property
    def real(self):
        return self.numbers > 0

    @property
    def ids(self):
        return tokens(*self.real.shape) * self.real

    @property
    def lengths(self):
        return [length for length in sum(self.rows, []) if length > 0]

    @property
    def documents(self):
        return [ids[None] for ids in self.ids[self.real].split(self.lengths)]

    @property
    def positions(self):
        return torch.ones_like(self.numbers).masked_scatter(self.real, positions_of(self.lengths))

    @property
    def offsets(self):
        """Each run of padding is a document too."""
        return offsets_of([abs(length) for length in sum(self.rows, [])])

    @property
    def dense_mask(self):
        same = (self.numbers[:, :, None] == self.numbers[:, None]) & self.real[:, None]
        return same.tril()[:, None]


def with_mask(batch):
    return {} if batch.real.all() else {"attention_mask": batch.real.long()}


FORMS = {
    "positions": lambda batch: {"position_ids": batch.positions} | with_mask(batch),
    "positions and a mask": lambda batch: {"position_ids": batch.positions, "attention_mask": batch.real.long()},
    "cu_seq_lens_q": lambda batch: {"cu_seq_lens_q": batch.offsets} | with_mask(batch),
    "cu_seqlens": lambda batch: {"cu_seqlens": batch.offsets.long().cpu()} | with_mask(batch),
    "padded offsets": lambda batch: (
        {"cu_seqlens": F.pad(batch.offsets, (0, 5), value=batch.real.numel()), "position_ids": batch.positions}
        | with_mask(batch)
    ),
    "positions that count on": lambda batch: (
        {"cu_seqlens": batch.offsets, "position_ids": (batch.real.cumsum(1) - 1).clamp_min(0)} | with_mask(batch)
    ),
    "seq_idx": lambda batch: {"seq_idx": batch.numbers.int()} | with_mask(batch),
    "a numbered mask": lambda batch: {"attention_mask": batch.numbers},
}
