"""Decide, from the installed code and never from its version number, whether a family's layers support a model.

Code that equals a tested release's, apart from comments and layout, is supported. Other code must pass the *probe*:

1. Each replaced class exists, and its forward has the same parameters as gattn's layer.
2. A small copy of the model, its *twin*, gives the same results stock and kernelized.
3. The *blind spots* of the replaced code, which the twin's run does not exercise, are as in a tested release.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from ...ops.utils.launch import logger
from ..models import RULES, Rule
from ..swaps import WrapForward
from .blind_spots import blind_spots
from .coverage import Coverage
from .isolation import isolated
from .probe import Results, difference, trials
from .replaced import files_fingerprint, is_model_code, replaced_functions, replaced_pairs, undecorated
from .source import function_fingerprint
from .tested import FINGERPRINTS
from .twin import build_twin, default_config, modeling_module, text_configs

Match = tuple[nn.Module, Rule]
Changed = dict[str, tuple[FunctionType, ...]]  # by class: its replaced functions that no tested release has

# The probes' results, keyed by all that a probe depends on: the reason for a refusal, or None for agreement.
VERDICTS: dict[tuple[Any, ...], str | None] = {}


def doubts(model: nn.Module, matches: Sequence[Match]) -> Iterator[str]:
    """For each model type and family that is not shown to agree, a sentence that begins with the class at fault."""
    groups: dict[tuple[str, str], dict[tuple[Any, ...], Match]] = {}
    for module, rule in matches:  # one module stands for all of its class
        groups.setdefault((rule.model_type, rule.family), {}).setdefault((type(module), id(rule)), (module, rule))
    for (model_type, family), group in groups.items():
        if doubt := _doubt(model, model_type, family, list(group.values())):
            yield doubt


def changed_extras(matches: Sequence[Match]) -> set[type]:
    """The classes that an extra layer would replace, but whose code is new. They stay stock, which is no fault."""
    examples = {type(module): (module, rule) for module, rule in matches if rule.is_extra}
    return {kind for kind, example in examples.items() if _unknown_functions(*example)}


def _unknown_functions(module: nn.Module, rule: Rule) -> list[FunctionType]:
    known = FINGERPRINTS.get(rule.model_type, "").split()
    return [each for each in replaced_functions(module, rule) if function_fingerprint(each.__code__) not in known]


def _doubt(model: nn.Module, model_type: str, family: str, matches: list[Match]) -> str | None:
    known = FINGERPRINTS.get(model_type, "").split()
    changed: Changed = {}
    for module, rule in matches:
        unknown = _unknown_functions(module, rule)
        changed[rule.class_name] = tuple(dict.fromkeys([*changed.get(rule.class_name, ()), *unknown]))
    files = files_fingerprint(model_type)
    if files in known and not any(changed.values()):
        return None
    for rule in _rules_for(model_type, family, changed):
        if not hasattr(modeling_module(model_type), rule.class_name):
            return f"{rule.class_name} has changed: transformers has no class of that name"
    if doubt := next(filter(None, (_other_parameters(*match) for match in matches)), None):
        return doubt

    configs = text_configs(model, model_type)
    # A submodule with no config is probed with the default one, and with its own float attributes.
    coefficients = {} if configs else {type(module).__name__: _floats_of(module) for module in model.modules()}
    for config in configs or [default_config(model_type)]:
        key = (files, family, repr(config.to_dict()), config._attn_implementation, repr(coefficients), *changed.items())
        if key not in VERDICTS:
            VERDICTS[key] = isolated(partial(_probe, model_type, family, config, coefficients, changed))
            if VERDICTS[key] is None:
                logger.info("the %s layers agree with the installed %s, which gattn has not seen", family, model_type)
        if VERDICTS[key] is not None:
            return VERDICTS[key]
    return None


def _rules_for(model_type: str, family: str, matched: Changed) -> list[Rule]:
    rules = [rule for rule in RULES if (rule.model_type, rule.family) == (model_type, family)]
    return [rule for rule in rules if not rule.is_extra or rule.class_name in matched]


def _floats_of(module: nn.Module) -> dict[str, float]:
    return {name: x for name, x in vars(module).items() if isinstance(x, float)}


def _other_parameters(module: nn.Module, rule: Rule) -> str | None:
    def parameters(function: Any) -> list[str]:
        found = inspect.signature(function).parameters.values()
        return [str(each.replace(annotation=each.empty)) for each in found if each.name != "self"]

    for stock, layer in replaced_pairs(module, rule):
        if (function := undecorated(stock)) is None:
            continue
        theirs, ours = parameters(function), parameters(layer.forward)
        if theirs != ours:
            takes = f"{function.__name__} takes ({', '.join(theirs)})"
            return f"{rule.class_name} has changed: its {takes}, and gattn's layer ({', '.join(ours)})"
    return None


def _probe(
    model_type: str, family: str, config: Any, coefficients: dict[str, dict[str, float]], changed: Changed
) -> str | None:
    rules, known = _rules_for(model_type, family, changed), FINGERPRINTS.get(model_type, "").split()
    coverage = Coverage(function.__code__ for functions in changed.values() for function in functions)
    try:
        stock = build_twin(model_type, config)
        for module in stock.modules():
            vars(module).update(coefficients.get(type(module).__name__, {}))
        with coverage.recording():
            expected = {name: trial(stock) for name, trial in trials(family).items()}
    except Exception as error:
        if files_fingerprint(model_type) in known and not any(map(is_model_code, sum(changed.values(), ()))):
            return None  # a tested release, with the user's own patch, such as a kernel that needs a GPU
        return f"{_subject(list(changed), changed)}: a small stock model can't be run to compare with ({error!r})"

    if problem := _disagreement(stock, rules, expected):
        # Find the class at fault: swap one more at a time, submodules before their callers, until the results differ.
        rules.sort(key=lambda rule: (not rule.class_name.endswith("Model"), _height(stock, rule)))
        rules.sort(key=lambda rule: isinstance(rule.swap, WrapForward))  # packing would expose a stock layer's change
        count = next((n for n in range(1, len(rules)) if _disagreement(stock, rules[:n], expected)), len(rules))
        return f"{_subject([rule.class_name for rule in reversed(rules[:count])], changed)}: {problem}"

    for class_name, functions in changed.items():
        for function in filter(is_model_code, functions):
            for spot in blind_spots(function.__code__, coverage):
                if spot.fingerprint not in known:
                    place = f"{function.__code__.co_qualname}, at line {spot.line},"
                    return f"{class_name} has changed, and can't be shown to agree: {place} has {spot.what}"
    return None


def _height(twin: nn.Module, rule: Rule) -> int:
    """A sort key that puts a module after its own submodules: the count of them."""
    return max((len(list(module.modules())) for module in twin.modules() if rule.names(module)), default=0)


def _disagreement(stock: nn.Module, rules: list[Rule], expected: dict[str, Results]) -> str | None:
    twin = copy.deepcopy(stock)
    for module in twin.modules():
        for rule in rules:
            if rule.names(module) and rule.swap.fits(module):
                rule.swap.prepare(module)()
    for name, trial in trials(rules[0].family).items():
        try:
            if problem := difference(trial(twin), expected[name]):
                return f"in {name}, with gattn's layer, {problem}"
        except Exception as error:
            return f"in {name}, gattn's layer raises {error!r}"
    return None


def _subject(suspects: list[str], changed: Changed) -> str:
    """Blame the first suspect whose own code has changed. If there is none, their inputs must have changed."""
    for name in suspects:
        if changed.get(name):
            return f"{name} has changed (in {', '.join(function.__code__.co_qualname for function in changed[name])})"
    return f"{suspects[0]} has changed in what it is built with or given"
