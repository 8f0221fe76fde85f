"""gattn and the installed peers of the gated delta rule, behind the interface of KDA's contenders."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kda.contenders import Contender, Prepared, delta_op
from kda.workloads import Inputs, leaf_names

from .workloads import COMBA, FAMILY


def with_fla_signature(op: Callable[..., Any], inputs: Inputs) -> Prepared:
    return Prepared([inputs[leaf] for leaf in leaf_names(inputs)], lambda: op(**inputs)[0])


def fla_interface(name: str, inputs: Inputs) -> Prepared:
    return with_fla_signature(delta_op(name, "chunk", "comba" if "p" in inputs else FAMILY), inputs)


def flash_qla(inputs: Inputs) -> Prepared:
    """By default it decides for itself whether and where to cut a sequence."""
    from flash_qla import chunk_gated_delta_rule

    return with_fla_signature(chunk_gated_delta_rule, inputs)


def flashinfer(inputs: Inputs) -> Prepared:
    """It takes packed tokens, and exp(g) and beta in fp32. None of that is charged to it."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule
    from flashinfer.utils import _cache_buf as workspaces

    batch, length = inputs["q"].shape[:2]
    tokens = [
        x.flatten(0, 1) for x in (inputs["q"], inputs["k"], inputs["v"], inputs["g"].exp(), inputs["beta"].float())
    ]
    options = {
        "cu_seqlens": torch.arange(batch + 1, device=inputs["q"].device) * length,
        "max_seqlen": length,
        "use_qk_l2norm_in_kernel": inputs["use_qk_l2norm_in_kernel"],
    }
    workspaces.clear()  # they only grow, so an earlier case's would count in this one's memory

    def call() -> Tensor:
        return chunk_gated_delta_rule(*tokens, **options).unflatten(0, (batch, length))

    return Prepared([], call, kept_bytes=lambda: sum(x.nbytes for x in workspaces.values()))


CONTENDERS = (
    Contender("gattn", "kernels", partial(fla_interface, "gattn")),
    Contender("fla", "fla", partial(fla_interface, "fla")),
    Contender("FlashInfer", "flashinfer", flashinfer, has_backward=False),
    Contender("FlashQLA", "flash_qla", flash_qla),
    Contender(COMBA, "kernels", partial(fla_interface, "gattn")),
)
