"""Whether a call may take the Hopper kernels whose correctness depends on how Triton compiles them.

There are three kinds. The Gluon kernels leave some barriers to the compiler. The loops of `dsa/common/tiling.py` need
it to double-buffer their keys. And the loops that use `tiles.opaque` need it to finish a wgmma before the next step's
loads. A release that has not been tested gets none of them.
"""

import functools

import triton

from . import releases
from .launch import INTERPRETED, architecture, log_path, logger


def trusts_compiler() -> bool:
    """Ask only where the answer chooses a kernel, since a no comes with a warning."""
    if INTERPRETED or architecture() != 90 or releases.is_trusted():
        return True
    warn_of_untested_release()
    return False


@functools.cache
def warn_of_untested_release() -> None:
    logger.warning(
        "gattn has not been tested with Triton %s, so its fastest Hopper kernels are off: the delta rules and the "
        "hyper-connections take up to twice as long, and sparse attention up to four times. To turn them on, set %s=1 "
        "and check the results with `python -m gattn` or gattn.self_check(). Tested: Triton %s.",
        triton.__version__,
        releases.OPT_IN,
        ", ".join(releases.TESTED_RELEASES),
    )


def safe_stages(stages: int) -> int:
    """`num_stages` for a loop that uses `opaque`. With one stage nothing is loaded ahead, so nothing can race."""
    return stages if stages == 1 or trusts_compiler() else 1


def card_obstacle() -> str | None:
    if INTERPRETED:
        return "the interpreter can't run Gluon"
    return None if architecture() == 90 else "this is no Hopper card"


def choose_gluon(stage: str, input_obstacle: str | None) -> bool:
    """It logs the choice. `input_obstacle` says why Hopper's kernel can't take this call's inputs."""
    reason = card_obstacle() or input_obstacle
    if reason is None and not trusts_compiler():
        reason = f"Triton {triton.__version__} is untested"
    log_path(stage, "Hopper's own kernel" if reason is None else f"the portable kernel, because {reason}")
    return reason is None
