"""The hyper-connection ops' argument records, and their checks."""

from typing import Any, NamedTuple

from torch import Tensor

from ..utils.checks import check_finite, check_range, check_shape, check_tensor, checked_count

FEWEST_STREAMS, MOST_STREAMS = 2, 8
MAX_WIDTH = 2**20  # keeps the offsets inside fn, and inside one token's streams, within 32 bits


class Options(NamedTuple):
    norm_eps: float
    eps: float
    sinkhorn_iters: int
    post_scale: float
    post_eps: float


class Weights(NamedTuple):
    """fn has n rows for `pre`, and then maybe n for `post` and n² for `comb`. Each of these gates has a scale."""

    fn: Tensor
    scale: Tensor
    base: Tensor


class Mix(NamedTuple):
    """The arguments of `hc_post`."""

    y: Tensor
    x: Tensor
    post: Tensor
    comb: Tensor | None


def check_streams(x: Tensor) -> None:
    check_tensor("x", x, None)
    if x.ndim < 2:
        raise ValueError(f"x must have shape [..., n, D], got {list(x.shape)}")
    check_range("x's number of streams n", x.shape[-2], FEWEST_STREAMS, MOST_STREAMS)
    check_range("x's width D", x.shape[-1], 1, MAX_WIDTH)


def check_mix(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> None:
    check_streams(x)
    *leading, n, width = x.shape
    check_tensor("y", y, x.device)
    check_shape("y", y, "[..., D]", (*leading, width))
    check_tensor("post", post, x.device)
    check_shape("post", post, "[..., n]", (*leading, n))
    if comb is not None:
        check_tensor("comb", comb, x.device)
        check_shape("comb", comb, "[..., n, n]", (*leading, n, n))


def check_weights(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, head: bool = False) -> None:
    n, width = x.shape[-2:]
    for name, weight in (("fn", fn), ("scale", scale), ("base", base)):
        check_tensor(name, weight, x.device)
    if head:
        check_shape("fn", fn, "[n, n·D]", (n, n * width))
    elif fn.shape != (n * (n + 2), n * width) and fn.shape != (2 * n, n * width):
        raise ValueError(
            f"fn must have shape [2n + n², n·D] = {[n * (n + 2), n * width]} or [2n, n·D] = {[2 * n, n * width]}, "
            f"got {list(fn.shape)}"
        )
    check_shape("scale", scale, "[gates in fn]", (min(fn.shape[0] // n, 3),))
    check_shape("base", base, "[rows of fn]", fn.shape[:1])


def checked_options(norm_eps: Any, eps: Any, sinkhorn_iters: Any, post_scale: Any, post_eps: Any) -> Options:
    return Options(
        check_finite("norm_eps", norm_eps, signed=False),
        check_finite("eps", eps, signed=False),
        checked_count("sinkhorn_iters", sinkhorn_iters, 1, 2**16),
        check_finite("post_scale", post_scale, signed=True),
        check_finite("post_eps", post_eps, signed=True),
    )
