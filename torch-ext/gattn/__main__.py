"""`python -m gattn`: check the kernels on this machine."""

import argparse
import sys

from .diagnostics.cases import FAMILIES
from .diagnostics.run import NothingToCheck, self_check


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m gattn",
        description="Run each op on the current GPU, forward and backward, against its PyTorch reference.",
        epilog="The exit status is 0 if all are within bounds, 1 if any is not, and 2 if nothing was checked.",
    )
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(FAMILIES)} (default: all)")
    try:
        return 0 if self_check(parser.parse_args().families or None).ok else 1
    except (NothingToCheck, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
