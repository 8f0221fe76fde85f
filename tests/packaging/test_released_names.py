"""Programs and pickles that were made with a released gattn keep working."""

import importlib
import inspect
from operator import attrgetter
from pathlib import Path

import pytest

from helpers.support import gattn

_, *RELEASED = Path(__file__).with_name("released_signatures.txt").read_text().splitlines()
# What `pickle.dumps` of a kernelized model names.
PICKLED = {
    "layers.conv": ["causal_conv1d_fn", "causal_conv1d_forward", "causal_conv1d_update"],
    "layers.kda": ["chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"],
    "layers.packing": ["add_document_offsets"],
    "layers.swaps": ["BundledRepository", "HookOverlay"],
}


def breaks(old, new):
    """The parameters through which a call that suited `old` would fail, or mean something else, with `new`."""
    old, new = (
        [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
        for function in (old, new)
    )
    positional = [each for each in old if each.kind == each.POSITIONAL_OR_KEYWORD]
    moved = [each for each, now in zip(positional, new, strict=False) if each != now]
    required = [each for each in new if each not in old and each.default is each.empty]
    required = [each for each in required if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return sorted({each.name for each in (*moved, *required, *(each for each in old if each not in new))})


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: 0, []),
        (lambda a, c=2, b=1, *, d=3: 0, ["b"]),
        (lambda a, b=2, *, d=3: 0, ["b"]),
        (lambda a, b=1: 0, ["d"]),
        (lambda a, b=1, *, d=3, e: 0, ["e"]),
    ],
    ids=["more options", "moved", "another default", "removed", "newly required"],
)
def test_what_counts_as_a_break(new, broken):
    assert breaks(lambda a, b=1, *, d=3: 0, new) == broken


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_name(line):
    path, _, parameters = line.partition("(")
    package, _, name = f"{gattn.__name__}.{path}".rpartition(".")
    assert name in importlib.import_module(package).__all__
    found = attrgetter(path)(gattn)
    if parameters:
        assert breaks(eval(f"lambda {parameters[:-1]}: None"), getattr(found, "forward", found)) == []
    elif not inspect.ismodule(found):
        assert found is getattr(gattn, name)


@pytest.mark.parametrize("module", PICKLED)
def test_pickled_names_are_where_they_were(module):
    found = importlib.import_module(f"{gattn.__name__}.{module}")
    assert [name for name in PICKLED[module] if not callable(getattr(found, name, None))] == []
