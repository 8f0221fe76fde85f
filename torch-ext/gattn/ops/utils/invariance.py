"""The switch for batch invariance: a result's bits then don't depend on what else is in the call.

They otherwise do wherever the shapes choose the order of a sum: split-KV, split-K, and segments of long sequences.
"""

from .checks import check_flag
from .plans import PLANS

_enabled = False


def set_batch_invariant(enabled: bool) -> None:
    """While on, a sequence's forward results have the same bits whatever else is in the call, and wherever it lies.

    For DSA and the hyper-connections that holds for each token, so prefill and decode agree too. A recurrent op gives
    the same results however its tokens are divided over calls. The switch is for the whole process. A CUDA graph keeps
    the setting that it was captured with.
    """
    global _enabled
    check_flag("enabled", enabled)
    if enabled != _enabled:
        PLANS.clear()
    _enabled = enabled


def is_batch_invariant() -> bool:
    return _enabled
