"""Seeded inputs for the hyper-connection ops, and their comparison with the oracle.

On a GPU each new n, D, form or type costs several compiles, so tests keep to the defaults where they can.
"""

import collections
import functools
import math

import pytest
import torch
import torch.nn.functional as F

from helpers import oracle
from helpers.cases import (
    BOUNDS,
    assert_close,
    assert_same_bits,
    converted,
    exact_in_every_type,
    guarded_results,
    named_outputs,
    results,
    sampler,
)
from helpers.support import DEVICE, gattn

OUTPUTS = {
    "hc_pre": ["post", "comb", "collapsed"],
    "hc_post": ["streams"],
    "hc_post_pre": ["streams", "post", "comb", "collapsed"],
    "hc_head": ["collapsed"],
}
PARAMETERS = ["fn", "scale", "base"]
PARAMETER_GRADIENTS = ["dfn", "dscale", "dbase"]
TOKEN_INPUTS = ["y", "x", "post", "comb"]
# Token counts for the two kinds of launch config, up to 64 tokens and above. Neither fills its last tile.
# From 65 to 1,024 tokens hc_post_pre runs the other two ops' kernels, so its fused kernel needs more.
FEW, MANY = (37 if DEVICE == "cuda" else 3), 1100
GATE_BOUND = 1e-3  # of post and comb, from bf16 streams
SLAB = 2**23  # elements of x that the oracle takes at a time


class Form:
    """An op, with or without a comb coming in and going out. Calling it gives its outputs by name."""

    def __init__(self, op, takes_comb=False, makes_comb=False):
        self.op, self.takes_comb, self.makes_comb = op, takes_comb, makes_comb
        self.mixes, self.projects = "post" in op, op != "hc_post"

    def __call__(self, **case):
        return self.named(getattr(gattn, self.op)(**case))

    def oracle(self, dtype, **case):
        rounding = {"stored_as": dtype} if self.op == "hc_post_pre" else {}
        return self.named(getattr(oracle, self.op)(**case, **rounding))

    def named(self, outputs):
        names = OUTPUTS[self.op]
        return dict(zip(names, outputs if len(names) > 1 else [outputs], strict=True))

    def case(self, tokens=FEW, n=4, D=80, dtype=torch.bfloat16, seed=0, **options):
        """Keyword arguments, for a count of tokens or their leading shape. Only x and y are not fp32."""
        tokens = (tokens,) if isinstance(tokens, int) else tokens
        randn = sampler(seed, DEVICE if math.prod(tokens) * n * D > SLAB else "cpu")
        case = {"x": randn(*tokens, n, D).mul_((randn(*tokens, 1, 1) / 2).exp()).to(dtype)}
        if self.mixes:
            case["y"], case["post"] = randn(*tokens, D).to(dtype), 2 * randn(*tokens, n).sigmoid()
            case["comb"] = (2 * randn(*tokens, n, n)).softmax(-1) if self.takes_comb else None
        if self.projects:
            groups = [n] if self.op == "hc_head" else [n, n, n * n][: 2 + self.makes_comb]
            case["fn"], case["base"] = randn(sum(groups), n * D) / math.sqrt(n * D), randn(sum(groups)) / 2
            case["scale"] = torch.tensor([0.9, 1.3, 1.7][: len(groups)], device=DEVICE)
        if self.makes_comb and DEVICE == "cpu":
            case["sinkhorn_iters"] = 3  # the default 20 would be most of the interpreter's time
        return case | options


OPS = {
    "pre": Form("hc_pre", makes_comb=True),
    "post": Form("hc_post", takes_comb=True),
    "post_pre": Form("hc_post_pre", takes_comb=True, makes_comb=True),
    "head": Form("hc_head"),
}
WITHOUT_COMB = {
    "pre, no comb": Form("hc_pre"),
    "post, no comb": Form("hc_post"),
    "post_pre, no comb": Form("hc_post_pre"),
}
ONE_COMB = {
    "post_pre, comb in": Form("hc_post_pre", takes_comb=True),
    "post_pre, comb out": Form("hc_post_pre", makes_comb=True),
}
FORMS = OPS | WITHOUT_COMB | ONE_COMB


def each(*names, on_gpu=()):
    forms = [pytest.param(FORMS[name], id=name) for name in names]
    forms += [pytest.param(FORMS[name], id=name, marks=pytest.mark.gpu) for name in on_gpu]
    return pytest.mark.parametrize("form", forms)


each_op, each_form, each_projection = each(*OPS), each(*OPS, *WITHOUT_COMB), each("pre", "post_pre", "head")
# The interpreter takes a program at a time, so only a GPU has the time for both.
few_and_many = pytest.mark.parametrize("tokens", [FEW, pytest.param(MANY, marks=pytest.mark.gpu)], ids=["few", "many"])


def without_options(case):
    return {name: x for name, x in case.items() if name in TOKEN_INPUTS + PARAMETERS}


def with_tokens(case, convert):
    return case | converted({name: x for name, x in case.items() if name in TOKEN_INPUTS}, convert)


def upstream_gradients(form, case, randn):
    """Random gradients for the outputs of [T, n, D] streams, shaped so that a fair bound shows any wrong term.

    - Those of post and comb are √D times larger, as hc_post makes them. Otherwise pre's would drown them.
    - A scale's gradient is one sum over tokens, which has no relative accuracy if it cancels. So each token's
      gradient is given a component of +1 along the way that its output moves as the scales grow.
    """
    dtype, (_, _, D) = case["x"].dtype, case["x"].shape
    before = named_outputs(form.oracle(dtype, **case))
    after = form.oracle(dtype, **case | {"scale": case["scale"].double() + 1e-6}) if form.projects else before
    upstream = {}
    for name, y in before.items():
        noise, way = randn(*y.shape).to(y).flatten(1), F.normalize((after[name] - y).flatten(1), eps=1e-300)
        dy = noise + (1 - (noise * way).sum(1, keepdim=True)) * way
        upstream[name] = exact_in_every_type(dy * (math.sqrt(D) if name in ("post", "comb") else 1)).view(y.shape)
    return upstream


def promised_bound(name, result, streams_dtype):
    if name in ("post", "comb") and streams_dtype == torch.bfloat16:
        return GATE_BOUND
    return max(BOUNDS[dtype][name.startswith("d")] for dtype in (streams_dtype, result.dtype))


def check_hc(form, case, backward=True, used=None):
    """Hold an op to its promised types, shapes and accuracy, with a loss on the outputs `used`. Returns `results`."""
    dtype, leading = case["x"].dtype, case["x"].shape[:-2]
    count, pieces = math.prod(leading), 1 + case["x"].numel() // SLAB

    def in_slabs(x):
        assert x.shape[: len(leading)] == leading
        return x.reshape(count, *x.shape[len(leading) :]).tensor_split(pieces)

    slabs = [with_tokens(case, lambda x, index=index: in_slabs(x)[index]) for index in range(pieces)]
    upstream = {}
    if backward:
        randn = sampler(99, DEVICE if pieces > 1 else "cpu")
        parts = [upstream_gradients(form, slab, randn) for slab in slabs]
        for name in used or list(parts[0]):
            dy = torch.cat([part.pop(name) for part in parts])
            upstream[name] = dy.view(leading + dy.shape[1:]).to(torch.float32 if name in ("post", "comb") else dtype)
    found = guarded_results(form, case, backward, upstream)

    totals = collections.defaultdict(float)
    for index, slab in enumerate(slabs):
        slab_upstream = {name: in_slabs(dy)[index] for name, dy in upstream.items()}
        exact = converted(slab, torch.Tensor.double)
        expected = results(functools.partial(form.oracle, dtype), exact, backward, slab_upstream)
        assert found.keys() == expected.keys()
        for name, x in expected.items():
            if name in PARAMETER_GRADIENTS:
                totals[name] += x
            else:
                assert_close(in_slabs(found[name])[index], x, promised_bound(name, found[name], dtype), name)
    for name, total in totals.items():
        assert_close(found[name], total, promised_bound(name, found[name], dtype), name)
    for name in found.keys() & OUTPUTS[form.op]:
        assert found[name].dtype == (torch.float32 if name in ("post", "comb") else dtype), name
    return found


def check_training_and_inference(form, case):
    trained = check_hc(form, case)
    served = guarded_results(form, case, backward=False)
    assert_same_bits(served, {name: trained[name] for name in served})
    return trained
