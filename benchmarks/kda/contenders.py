"""gattn and the installed peers, each behind one interface.

A contender turns a case's inputs into its own, outside the timed region, and returns them with its call. Gradients are
taken for q, k, v, g, beta and any p as it returns them.
"""

import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from package import load_gattn

from .workloads import BOUNDED_FLA, HEAD_SIZE, Inputs, leaf_names

FLA_INTERFACE = ("gattn", "fla")

os.environ["FLA_FLASH_KDA"] = os.environ["FLA_FLASH_QLA"] = "0"  # or fla would hand some calls to these peers
os.environ.setdefault("FLA_TILELANG", "0")  # or installing FlashQLA, which brings TileLang, would change fla's backward


class Prepared(NamedTuple):
    leaves: list[Tensor]
    call: Callable[[], Tensor]
    normalised_before: bool = False  # then its dq and dk are other quantities than the rest's
    kept_bytes: Callable[[], int] = lambda: 0  # of a workspace that outlives the call, and so is in no later peak


class Contender(NamedTuple):
    name: str
    package: str
    prepare: Callable[[Inputs], Prepared]
    has_backward: bool = True


def delta_op(name: str, form: str, family: str) -> Callable[..., Any]:
    """gattn's or fla's `chunk` or `fused_recurrent` function."""
    if name == "fla" and family != "kda":
        # On Hopper with Triton before 3.7.1, fla refuses this backward as miscompiled. It is timed all the same.
        importlib.import_module("fla.ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True
    return getattr(
        load_gattn() if name == "gattn" else importlib.import_module(f"fla.ops.{family}"), f"{form}_{family}"
    )


def fla_interface(name: str, inputs: Inputs, **options: bool) -> Prepared:
    op = delta_op(name, "chunk", "comba" if "p" in inputs else "kda")
    arguments = {"use_qk_l2norm_in_kernel": True} | options | inputs
    return Prepared([inputs[leaf] for leaf in leaf_names(inputs)], lambda: op(**arguments)[0])


def cudnn(inputs: Inputs) -> Prepared:
    """Its Hopper kernels take q and k already normalised, which is not charged to it, and packed input only."""
    from cudnn.linear_attention.ops import kimi_delta_attention

    batch, length = inputs["q"].shape[:2]
    q, k = (torch.nn.functional.normalize(inputs[name].float(), dim=-1).to(inputs["v"].dtype) for name in "qk")
    leaves = [x.detach().flatten(0, 1) for x in (q, k, inputs["v"], inputs["g"], inputs["beta"].float())]
    bounds = inputs.get("cu_seqlens", torch.arange(batch + 1, dtype=torch.int32, device="cuda") * length)
    return Prepared(leaves, lambda: kimi_delta_attention(*leaves, bounds)[0], normalised_before=True)


def flash_kda(inputs: Inputs) -> Prepared:
    """It takes logits, of beta and of gates between −5 and 0."""
    import flash_kda

    heads = inputs["q"].shape[2]
    logits = [(inputs["g"] / -5).logit().bfloat16(), inputs["beta"].float().logit().bfloat16()]
    gate = {"A_log": torch.zeros(heads, device="cuda"), "dt_bias": torch.zeros(heads, HEAD_SIZE, device="cuda")}
    bounds = inputs["cu_seqlens"].long() if "cu_seqlens" in inputs else None

    def call() -> Tensor:
        tokens, out = (inputs["q"], inputs["k"], inputs["v"], *logits), torch.empty_like(inputs["v"])
        flash_kda.fwd(*tokens, HEAD_SIZE**-0.5, out, **gate, lower_bound=-5.0, cu_seqlens=bounds)
        return out

    return Prepared([], call)


CONTENDERS = (
    Contender("gattn", "kernels", partial(fla_interface, "gattn")),
    Contender("fla", "fla", partial(fla_interface, "fla")),
    Contender(BOUNDED_FLA, "fla", partial(fla_interface, "fla", safe_gate=True)),
    Contender("cuDNN", "cudnn", cudnn),
    Contender("FlashKDA", "flash_kda", flash_kda, has_backward=False),
)


def installed(contenders: tuple[Contender, ...] = CONTENDERS) -> list[Contender]:
    return [contender for contender in contenders if importlib.util.find_spec(contender.package)]
