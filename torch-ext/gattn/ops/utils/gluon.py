"""Whether this card and this Triton can run the kernels that are written in Gluon for Hopper."""

import triton

from .launch import INTERPRETED, architecture, log_path

# Gluon's interface changes from one release to the next, so its kernels are imported only under these.
TRITON_RELEASES = ("3.6", "3.7")


def platform_obstacle() -> str | None:
    if INTERPRETED:
        return "the interpreter can't run Gluon"
    if architecture() != 90:
        return "this is no Hopper card"
    if ".".join(triton.__version__.split(".")[:2]) not in TRITON_RELEASES:
        return f"Hopper's needs Triton {' or '.join(TRITON_RELEASES)}, and this is {triton.__version__}"
    return None


def choose_gluon(stage: str, input_obstacle: str | None) -> bool:
    """It logs the choice. `input_obstacle` says why Hopper's kernel can't take this call's inputs."""
    reason = platform_obstacle() or input_obstacle
    log_path(stage, "Hopper's own kernel" if reason is None else f"the portable kernel, because {reason}")
    return reason is None
