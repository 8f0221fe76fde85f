"""Whether a call may take the Hopper kernels whose correctness depends on how Triton compiles them.

There are three kinds. The Gluon kernels leave some barriers to the compiler. The loops of `dsa/common/tiling.py` need
it to double-buffer their keys. And the loops that use `tiles.opaque` need it to finish a wgmma before the next step's
loads. A release that has not been tested gets none of them.
"""

import functools
from collections.abc import Callable

import triton

from . import releases
from .card import INTERPRETED, current_card
from .launch import logger
from .stage import Candidate, Chosen


def trusts_compiler() -> bool:
    """Ask only where the answer chooses a kernel, since a no comes with a warning."""
    if INTERPRETED or current_card().mma != "wgmma" or releases.is_trusted():
        return True
    warn_of_untested_release()
    return False


@functools.cache
def warn_of_untested_release() -> None:
    logger.warning(
        "gattn has not been tested with Triton %s, so its fastest Hopper kernels are off: the delta rules and DSA "
        "take up to about three times as long, and the hyper-connections 1.5 times. To turn them on, set %s=1 "
        "and check the results with `python -m gattn` or gattn.self_check(). Tested: Triton %s.",
        triton.__version__,
        releases.OPT_IN,
        ", ".join(releases.TESTED_RELEASES),
    )


def safe_stages(stages: int) -> int:
    """`num_stages` for a loop that uses `opaque`. With one stage nothing is loaded ahead, so nothing can race."""
    return stages if stages == 1 or trusts_compiler() else 1


def why_card_lacks_gluon() -> str | None:
    if INTERPRETED:
        return "the interpreter can't run Gluon"
    return None if current_card().mma == "wgmma" else "the Gluon kernel needs a Hopper GPU"


def has_gluon() -> bool:
    """Whether `gluon_for_hopper` takes the calls that meet its needs."""
    return why_card_lacks_gluon() is None and trusts_compiler()


def gluon_for_hopper(configure: Callable[..., Chosen], needs: Callable[..., str | None]) -> Candidate[Chosen]:
    """`needs` names what the kernel needs of a call's inputs and does not get, or returns None."""

    def unsupported_reason(*arguments: object) -> str | None:
        if reason := why_card_lacks_gluon():
            return reason
        if need := needs(*arguments):
            return f"the Gluon kernel needs {need}"
        return None if trusts_compiler() else f"Triton {triton.__version__} is untested"

    return Candidate("the Gluon kernel for Hopper", configure, unsupported_reason)
