"""`kernelize` and `unkernelize`: apply the rules of models.py to a model, and take them back."""

from collections.abc import Iterable
from typing import get_args

from torch import nn

from ..ops.utils.launch import logger
from .dsa.refusals import OPTIONAL
from .models import RULES, TRANSFORMERS_RELEASES, Rule
from .swaps import SetAttribute, Swap, check_model


def kernelize(model: nn.Module, *, families: Iterable[str] | None = None) -> dict[str, tuple[str, ...]]:
    """Swap gattn's layers into a transformers model, in place, until `unkernelize`.

    Nothing is downloaded, and the model's other kernels stay as they are. If it raises, nothing has changed.

    Args:
        model: a transformers model, a part of one, or a wrapper around one, on any device.
        families: the kernel families to use, such as `["kda"]`. By default, all that fit.

    Returns:
        The names of the layers now in each module, by the module's path.
    """
    check_model(model)
    rules = _rules_of(families)
    _check_transformers()

    named = [(path, module, rule) for path, module in model.named_modules() for rule in rules if rule.names(module)]
    matches = [(path, module, rule) for path, module, rule in named if rule.swap.fits(module)]
    fitting = {rule.family for _, _, rule in matches if rule.swap.layers}
    if not fitting:
        classes = ", ".join(dict.fromkeys(rule.class_name for rule in rules if rule.swap.layers))
        raise ValueError(
            f"no gattn layer fits {type(model).__name__}: it holds none of transformers' own {classes} "
            "(not counting those with trust_remote_code=True, a patched forward, an hc_mult outside 2 to 8, "
            "or other sizes past the ops' limits)"
        )

    # A call that the other families serve must not start to fail because DSA came along unasked.
    optional = SetAttribute(OPTIONAL, families is None and fitting != {"dsa"})
    changes = []
    swapped: dict[str, tuple[str, ...]] = {}
    for path, module, rule in matches:
        if rule.family in fitting:
            changes.append(rule.swap.prepare(module))
            if rule.is_sparse_attention:
                changes.append(optional.prepare(module))
            for layer in rule.swap.layers:
                swapped[path] = (*swapped.get(path, ()), layer.__name__)
    for apply in changes:
        apply()
    if left := [path for path, _, rule in named if rule.is_sparse_attention and path not in swapped]:
        logger.warning(
            "%s and %d more stay stock, in memory that grows as queries × keys: "
            "they, or a part of them, are patched or wrapped, or too wide for the ops",
            left[0],
            len(left) - 1,
        )
    return swapped


def unkernelize(model: nn.Module) -> None:
    """Undo `kernelize`. A model that has none of gattn's layers is left as it is."""
    check_model(model)
    for module in model.modules():
        for kind in get_args(Swap):
            kind.undo(module)


def _rules_of(families: Iterable[str] | None) -> list[Rule]:
    if families is None:
        return list(RULES)
    if isinstance(families, str):
        raise TypeError(f"families is the string {families!r}, expected a list such as [{families!r}]")
    families = list(families)
    known = sorted({rule.family for rule in RULES})
    if not families or any(family not in known for family in families):
        raise ValueError(f"families is {families}, expected one or more of {known}")
    return [rule for rule in RULES if rule.family in families]


def _check_transformers() -> None:
    import transformers

    if ".".join(transformers.__version__.split(".")[:2]) not in TRANSFORMERS_RELEASES:
        raise RuntimeError(
            f"transformers is version {transformers.__version__}, and gattn.kernelize knows only "
            f"{', '.join(TRANSFORMERS_RELEASES)}"
        )
