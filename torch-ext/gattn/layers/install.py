"""`kernelize` and `unkernelize`: apply the rules of models.py to a model, and take them back."""

import warnings
from collections.abc import Iterable
from typing import get_args

from torch import nn

from ..ops.utils.launch import logger
from .agreement.verdict import changed_extras, doubts
from .dsa.refusals import OPTIONAL
from .models import RULES, Rule
from .parallel.accelerate import restore_config
from .parallel.language_models import prepare_language_models
from .swaps import PIP_COMMAND, SetAttribute, Swap, check_model


def kernelize(
    model: nn.Module, *, families: Iterable[str] | None = None, strict: bool = True
) -> dict[str, tuple[str, ...]]:
    """Swap gattn's layers into a transformers model, in place, until `unkernelize`.

    Nothing is downloaded, and the model's other kernels stay as they are. If it raises, nothing has changed.

    Args:
        model: a transformers model, a submodule of one, or a wrapper around one, on any device.
        families: the kernel families to use, such as `["kda"]`. By default, all that fit.
        strict: whether to raise, or only to warn, if the installed transformers' code for this model can't be shown to
            agree with the layers.

    Returns:
        The names of the layers now in each module, by the module's path.
    """
    check_model(model)
    if not isinstance(strict, bool):
        raise TypeError(f"strict is {strict!r}, expected True or False")
    rules = _rules_of(families)

    named = [(path, module, rule) for path, module in model.named_modules() for rule in rules if rule.names(module)]
    matches = [(path, module, rule) for path, module, rule in named if _fits(module, rule, strict)]
    fitting = {rule.family for _, _, rule in matches if rule.is_essential}
    if not fitting:
        raise ValueError(f"no gattn layer fits {type(model).__name__}: {_why_nothing_fits(model, rules)}")
    unknown = changed_extras([(module, rule) for _, module, rule in matches])
    matches = [(path, x, rule) for path, x, rule in matches if rule.family in fitting and type(x) not in unknown]

    # If DSA was not asked for and other families fit too, a call that it does not support falls back to the stock code.
    optional = SetAttribute(OPTIONAL, families is None and fitting != {"dsa"})
    changes = []
    swapped: dict[str, tuple[str, ...]] = {}
    for path, module, rule in matches:
        changes.append(rule.swap.prepare(module))
        if rule.is_sparse_attention:
            changes.append(optional.prepare(module))
        for layer in rule.swap.layers:
            swapped[path] = (*swapped.get(path, ()), layer.__name__)
    changes += prepare_language_models(model, [module for _, module, rule in matches if rule.wraps_text_model])
    for doubt in doubts(model, [(module, rule) for _, module, rule in matches]):
        _refuse_or_warn(doubt, strict)
    for apply in changes:
        apply()
    if left := [path for path, _, rule in named if rule.is_sparse_attention and path not in swapped]:
        logger.warning(
            "%s and %d more stay stock, in memory that grows as queries × keys: "
            "they, or their submodules, are patched or wrapped, or too wide for the ops",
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
        restore_config(module)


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


def _fits(module: nn.Module, rule: Rule, strict: bool) -> bool:
    try:
        return rule.swap.fits(module)
    except AttributeError as error:
        if not rule.is_extra:
            _refuse_or_warn(f"{rule.class_name} has changed: it lacks what gattn's layer reads ({error})", strict)
        return False


def _refuse_or_warn(doubt: str, strict: bool) -> None:
    if strict:
        raise RuntimeError(f"{doubt}. Run `{PIP_COMMAND}`, or pass strict=False to swap the layers in regardless")
    warnings.warn(f"{doubt}. With strict=False, the results may be wrong; `{PIP_COMMAND}` is tested", stacklevel=3)


def _why_nothing_fits(model: nn.Module, rules: list[Rule]) -> str:
    sources = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    if any(source.startswith("transformers_modules.") for source in sources):
        return "it runs the checkpoint's own code. Load it with trust_remote_code=False, to get transformers' classes"
    held = [rule for rule in RULES if rule.is_essential and any(map(rule.names, model.modules()))]
    if asked := dict.fromkeys(rule.class_name for rule in held if rule in rules):
        return (
            f"each {' and '.join(asked)} has a patched forward, an hc_mult outside 2 to 8, "
            "or other sizes past the ops' limits"
        )
    if held:
        return f"it has only the families {sorted({rule.family for rule in held})}"
    if usual := dict.fromkeys(rule.class_name for rule in rules if rule.is_essential and rule.source in sources):
        return f"it holds no {' or '.join(usual)}. If transformers has renamed that, run `{PIP_COMMAND}`"
    return f"it is none of transformers' own {', '.join(sorted({rule.model_type for rule in rules}))}"
