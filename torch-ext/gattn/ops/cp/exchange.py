"""What ranks send to each other: one all-gather in each direction, whatever the length of their runs.

Only a rank's first document can have begun on an earlier rank, and only its last can go on to a later one. So in the
forward each rank sends the summary of its tokens of the last document, and in the backward that of the first. Every
rank joins the all-gather, with zeros if that document does not cross its run's edge.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.autograd import save, saved
from ..utils.op import Gradients, Op
from ..utils.private import process_group_named
from .gather import gather
from .merge import merged_states


class Link(NamedTuple):
    """How a rank's run joins those of the other ranks."""

    group: str | None  # its name, or None without context parallelism
    ranks_before: int  # earlier ranks that hold tokens of the first document
    ranks_after: int  # later ranks that hold tokens of the last
    descending: bool = False  # whether "earlier" ranks have higher numbers, as in a zigzag's second runs

    @property
    def ranks_crossed(self) -> int:
        """The later ranks that the last document enters and also leaves. The backward needs their transitions."""
        return torch.sym_max(self.ranks_after - 1, 0)


ALONE = Link(None, 0, 0)


def gather_sharing(link: Link, x: Tensor) -> Tensor:
    """x from the `ranks_before`, this rank and the `ranks_after`, in that order."""
    group = process_group_named(link.group)
    gathered, rank = gather(x, group.group_name), group.rank()
    if link.descending:
        gathered, rank = gathered.flip(0), group.size() - 1 - rank
    return gathered[rank - link.ranks_before : rank + 1 + link.ranks_after]


def pass_state(link: Link, summary: Tensor) -> tuple[Tensor | None, Tensor]:
    """The first document's incoming state, or None if it starts here, and the transitions of the `ranks_crossed`.

    `summary` is the last document's [transition | offset], of shape [1, HV, K, K + V]. If that document starts here,
    its offset includes the initial state, and its transition is not read.
    """
    shared = gather_sharing(link, summary)
    key_size, before = summary.shape[2], link.ranks_before
    transitions, offsets = shared[..., :key_size], shared[..., key_size:]
    crossed = transitions[before + 1 : -1, 0].clone(memory_format=torch.contiguous_format)
    if before == 0:
        return None, crossed
    return merged_states(transitions[1:before], offsets[1:before], offsets[0], reverse=False)[-1], crossed


def pass_gradient(link: Link, crossed: Tensor, offset: Tensor) -> Tensor | None:
    """The gradient of the last document's outgoing state, or None if it ends here.

    `offset` [1, HV, K, V] is the first document's reverse offset, with its final state's gradient if it ends here.
    """
    offsets = gather_sharing(link, offset)[link.ranks_before + 1 :]
    return merged_states(crossed[:, None], offsets[:-1], offsets[-1], reverse=True)[0] if link.ranks_after else None


def exchange_windows(window: Tensor, length: int, reverse: bool, link: Link) -> Tensor:
    """The convolution's halo: the W tokens before the run, [1, D, W], from each rank's last W of its last document.

    Runs of `length` tokens may be shorter than W. A rank's window then has zeros for the tokens on earlier ranks, and
    the receiver adds those ranks' windows, shifted. `reverse` is the transpose of all this, for the backward.
    """
    width = window.shape[2]
    shared, total = gather_sharing(link, window), window.new_zeros(window.shape)
    nearest_first = shared[link.ranks_before + 1 :] if reverse else shared[: link.ranks_before].flip(0)
    for shift, other in zip(range(0, width, max(length, 1)), nearest_first, strict=False):
        total += F.pad(other, (shift, -shift) if reverse else (-shift, shift))
    return total


def prepare_backward(ctx: Any, total: Tensor, window: Tensor, length: int, reverse: bool, link: Link) -> None:
    save(ctx, length, reverse, link)


def backward(ctx: Any, d_total: Tensor) -> Gradients:
    length, reverse, link = saved(ctx)
    return {"window": pass_window(d_total, length, not reverse, link)}


pass_window = Op(
    "pass_window",
    kernels=exchange_windows,
    reference=None,
    fake=lambda window, length, reverse, link: window.new_empty(window.shape),
)
pass_window.define_backward(prepare_backward, backward)
