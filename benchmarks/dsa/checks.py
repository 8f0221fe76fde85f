"""A contender's error on a sample of the queries, against fp64. gattn's must be within its promise."""

from collections.abc import Callable

import torch
from torch import Tensor

from report import GRADIENT_BOUND, OUTPUT_BOUND, checked, checked_error

from . import plain
from .workloads import INDEXER_TOPK, LEAVES, LOGITS, TOPK, Case, Inputs

SAMPLE_SIZE = 32
PER_QUERY = ("q", "index_q", "weights", "starts", "ends", "indices", "lse", "block_table")


def sample_rows(case: Case) -> list[int]:
    """The first query, the last, and others evenly between."""
    return sorted({step * (case.queries - 1) // (SAMPLE_SIZE - 1) for step in range(SAMPLE_SIZE)})


def exact_inputs(inputs: Inputs, rows: list[int]) -> Inputs:
    """Those queries' inputs, with their floats in fp64. The plain ops widen the keys, after any gather."""
    sample = {name: x.detach()[rows] for name, x in inputs.items() if name in PER_QUERY}
    return inputs | {name: x.double() if x.is_floating_point() else x for name, x in sample.items()}


def exact_logits(inputs: Inputs, rows: list[int]) -> Tensor:
    """A query at a time, since its scores for 64 heads and 800,000 keys take 400 MB."""
    tensors = {name: x for name, x in inputs.items() if name != "topk"}
    return torch.cat([plain.indexer_logits(**exact_inputs(tensors, [row])) for row in rows])


def share_not_chosen(picks: Tensor, logits: Tensor) -> float:
    """The fraction of the exact top-k indices, with ties to the lower index, that a list lacks."""
    best = logits.sort(descending=True, stable=True).indices[:, : picks.shape[1]]
    return 1 - sum(torch.isin(*lists).sum().item() for lists in zip(best, picks.long(), strict=True)) / best.numel()


def shortfall(picks: Tensor, logits: Tensor) -> float:
    """How far a selected logit lies below the true k-th, over its row's RMS. Infinite for a repeat or a bad index."""
    picks = picks.long().sort().values
    if (picks.diff() == 0).any() or picks.min() < 0 or picks.max() >= logits.shape[1]:
        return torch.inf
    gaps = logits.topk(picks.shape[1]).values[:, -1] - logits.gather(1, picks).amin(1)
    return (gaps / logits.where(logits.isfinite(), torch.nan).square().nanmean(1).sqrt()).max().item()


def output_error(name: str, case: Case, inputs: Inputs, output: Tensor) -> float:
    rows = sample_rows(case)
    actual = output.detach()[rows]
    if case.op == TOPK:
        return checked(name, share_not_chosen(actual, inputs["logits"][rows]), 0)
    if case.op == INDEXER_TOPK:
        return checked(name, shortfall(actual, exact_logits(inputs, rows)), OUTPUT_BOUND)
    if case.op == LOGITS:
        expected = exact_logits(inputs, rows)
        agreed = actual.isneginf() & expected.isneginf()
        return checked_error(name, [(actual[~agreed], expected[~agreed])], OUTPUT_BOUND)
    return checked_error(name, [(actual, getattr(plain, case.op)(**exact_inputs(inputs, rows)))], OUTPUT_BOUND)


def leaf_names(case: Case, inputs: Inputs) -> list[str]:
    return [name for name in LEAVES[case.op] if name in inputs]


def gradient_error(
    name: str, case: Case, inputs: Inputs, gradients: Callable[[Tensor], tuple[Tensor, ...]], d_out: Tensor
) -> float:
    """The output's gradient is kept on the sample alone, so that the keys' gradients are sums over the sample too."""
    rows, names = sample_rows(case), leaf_names(case, inputs)
    exact = exact_inputs(inputs, rows)
    leaves = {leaf: exact[leaf].detach().double().requires_grad_() for leaf in names}
    output = getattr(plain, case.op)(**exact | leaves)
    expected = torch.autograd.grad(output, list(leaves.values()), d_out[rows].double())
    kept = torch.zeros_like(d_out)
    kept[rows] = d_out[rows]
    actual = (x[rows] if leaf in PER_QUERY else x for leaf, x in zip(names, gradients(kept), strict=True))
    return checked_error(name, list(zip(actual, expected, strict=True)), GRADIENT_BOUND)
