"""Seeded inputs for the ops, and their comparison with the oracle."""

import contextlib
import itertools

import torch
import torch.nn.functional as F

from helpers.support import DEVICE, gattn

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# The promised relative errors, of outputs and of gradients.
BOUNDS = {torch.bfloat16: (6e-3, 1e-2), torch.float16: (6e-3, 1e-2), torch.float32: (2e-3, 2e-3)}
TOKEN_INPUTS = {"q", "k", "v", "p", "g", "beta", "x", "residual"}
# A norm can hide a few wrong elements. No single error may exceed this many bounds of the largest value.
PEAK_FACTOR = 3


def sampler(seed, drawn_on="cpu"):
    """randn. Drawn on the CPU, it is the same on every device."""
    generator = torch.Generator(drawn_on).manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, device=drawn_on).to(DEVICE)


def boundaries(lengths, start=0, dtype=torch.int32):
    return torch.tensor(list(itertools.accumulate(lengths, initial=start)), dtype=dtype, device=DEVICE)


def kda_case(batch=1, length=100, heads=2, group=1, K=64, V=64, dtype=torch.bfloat16, lengths=None, seed=0, **options):
    """Keyword arguments for `chunk_kda`, with states, and with channels that remember from one token to thousands."""
    randn = sampler(seed)
    options = {"use_qk_l2norm_in_kernel": True, "output_final_state": True, **options}
    if options.get("use_gate_in_kernel") and "A_log" not in options:
        # A_log's gradient is one sum of both signs for each head. One can be near 0 by chance, and then has no relative
        # accuracy, so its norm is taken over a model's 32, or what the interpreter has time for.
        heads = max(heads, (32 if DEVICE == "cuda" else 8) // group)
    count, value_heads = batch, heads * group
    if lengths is not None:
        count, length = len(lengths), sum(lengths)
        options["cu_seqlens"] = boundaries(lengths)
    q, k = randn(batch, length, heads, K), randn(batch, length, heads, K)
    if not options["use_qk_l2norm_in_kernel"]:
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    g, beta = randn(batch, length, value_heads, K), randn(batch, length, value_heads)
    if options.get("use_gate_in_kernel"):
        g = g.to(dtype)
        options = {"A_log": randn(value_heads) / 2, "dt_bias": 3 * randn(value_heads * K) - 4, **options}
    else:
        g = -torch.logspace(-4, 0, K, device=DEVICE) * g.sigmoid()
    beta = beta if options.get("use_beta_sigmoid_in_kernel") else beta.sigmoid()
    state = randn(count, value_heads, *((V, K) if options.get("state_v_first") else (K, V)))
    tensors = {"q": q, "k": k, "v": randn(batch, length, value_heads, V), "beta": beta}
    return {name: x.to(dtype) for name, x in tensors.items()} | {"g": g, "initial_state": state} | options


def head_gates(randn, shape):
    """One log gate for each head. Most are weak, and a few forget nearly all."""
    return -(2 * randn(*shape) - 5.5).exp()


def gdn_case(*sizes, seed=0, **options):
    """The same for `chunk_gated_delta_rule`. A fused gate's heads remember from tens of tokens to hundreds."""
    case, randn = kda_case(*sizes, seed=seed, **options), sampler(seed + 1000)
    if not options.get("use_gate_in_kernel"):
        return case | {"g": head_gates(randn, case["beta"].shape)}
    dt_bias = options.get("dt_bias", randn(case["v"].shape[2]) - 4.5)
    return case | {"g": case["g"][..., 0].contiguous(), "dt_bias": dt_bias}


def comba_case(*sizes, seed=0, **options):
    """The same for `chunk_comba`. p is near k, as in a model."""
    case, randn = kda_case(*sizes, seed=seed, **options), sampler(seed + 1000)
    k = case["k"].float()
    p = k * (1 + randn(*k.shape) / 2) + randn(*k.shape) * k.norm(dim=3, keepdim=True) * k.shape[3] ** -0.5 / 3
    return case | {"p": (0.8 * p).to(case["k"].dtype), "g": head_gates(randn, case["beta"].shape)}


def remembering(case):
    """With random keys a state is overwritten within a few hundred tokens. Here it lasts for the whole input."""
    length = case["k"].shape[1]
    return case | {"g": case["g"] * min(1, 20 / length), "beta": case["beta"] * min(0.5, 60 / length)}


def merge_case(steps=3, N=2, heads=1, K=16, V=24, seed=0):
    """Keyword arguments for `merge_summaries`. A transition keeps a state's size, and is far from symmetric."""
    randn = sampler(seed)
    transitions, offsets = randn(steps, N, heads, K, K) * K**-0.5, randn(steps, N, heads, K, V)
    return {"transitions": transitions, "offsets": offsets, "initial_state": randn(N, heads, K, V)}


def conv_case(batch=2, length=20, D=48, W=4, dtype=torch.bfloat16, lengths=None, seed=0, **options):
    """Keyword arguments for `causal_conv1d`, with every optional input."""
    randn = sampler(seed)
    count = batch
    if lengths is not None:
        batch, count, length = 1, len(lengths), sum(lengths)
        options["cu_seqlens"] = boundaries(lengths)
    shapes = {"x": (batch, length, D), "weight": (D, W), "bias": (D,), "residual": (batch, length, D)}
    tensors = {name: randn(*shape).to(dtype) for name, shape in {**shapes, "initial_state": (count, D, W)}.items()}
    return tensors | {"output_final_state": True, "activation": "silu"} | options


def norm_case(shape=(2, 5, 3, 128), dtype=torch.bfloat16, seed=0, **options):
    """Keyword arguments for `rms_norm_gated`, with every optional input."""
    randn = sampler(seed)
    shapes = {"x": shape, "g": shape, "weight": shape[-1:], "bias": shape[-1:], "residual": shape}
    return {name: randn(*size).to(dtype) for name, size in shapes.items()} | {"prenorm": True} | options


# How each design of layer lays out its input projections, and what its gates are. `low_rank` names those of low rank.
EACH_APART = (("q",), ("k",), ("v",), ("forget",), ("gate",), ("beta",))
KIMI_LINEAR = {"fields": EACH_APART, "gate_per_channel": True, "low_rank": ("forget", "gate")}
QWEN3_5 = {"fields": (("q", "k", "v"), ("gate",), ("beta",), ("forget",)), "silu": True}
QWEN3_NEXT = {"fields": (("q", "k", "v", "gate"), ("beta", "forget")), "interleaved": True, "silu": True}
OLMO_HYBRID = {"fields": EACH_APART, "allow_neg_eigval": True, "silu": True}


def field_widths(spec):
    """Each field's columns, over all heads."""
    keys, values = spec.key_heads * spec.key_size, spec.value_heads * spec.value_size
    gates = spec.value_heads * (spec.key_size if spec.gate_per_channel else 1)
    return {"q": keys, "k": keys, "v": values, "forget": gates, "gate": values, "beta": spec.value_heads}


def layer_step_case(
    fields,
    count=2,
    heads=3,
    group=1,
    K=16,
    V=None,
    hidden=72,
    W=4,
    low_rank=(),
    dtype=torch.bfloat16,
    seed=0,
    **options,
):
    """Keyword arguments for `layer_step`, from one of the designs above. Each projection keeps its input's size."""
    randn, V, step = sampler(seed), V or K, gattn.ops.common.layer_step
    norm_options = {"silu": options.pop("silu", False), "eps": options.pop("eps", 1e-5)}
    sizes = {"key_heads": heads, "value_heads": heads * group, "key_size": K, "value_size": V}
    spec = step.LayerSpec(fields, **{"interleaved": False, "gate_per_channel": False} | sizes | options)
    widths = field_widths(spec)
    channels = widths["q"] + widths["k"] + widths["v"]

    def matrix(rows, columns):
        return (randn(rows, columns) / columns**0.5).to(dtype)

    heights = [sum(K if name in low_rank else widths[name] for name in names) for names in fields]
    ups = [matrix(widths[name], K) if name in low_rank else None for name in ("forget", "gate")]
    others = randn(channels, 1, W).to(dtype), randn(1, 1, heads * group, 1), randn(widths["forget"]), randn(V).to(dtype)
    return {
        "x": randn(count, 1, hidden).to(dtype),
        "projections": tuple(matrix(height, hidden) for height in heights),
        "weights": step.HeadWeights(*ups, *others),
        "window": randn(count, channels, W).to(dtype),
        "state": randn(count, heads * group, K, V),
        "spec": spec,
    } | norm_options


def with_pair(norm):
    """A gated norm whose results are always "out" and "state", which is the sum before the norm."""
    return lambda **case: norm(**case) if case["prenorm"] else (norm(**case), None)


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def converted(case, convert):
    return {name: convert(x) if is_float(x) else x for name, x in case.items()}


def with_tensors(case, convert, names=None):
    """Unlike `converted`, this reaches the index tensors too."""
    return {name: convert(x) if torch.is_tensor(x) and name in (names or case) else x for name, x in case.items()}


def with_tokens(case, convert):
    return case | converted({name: x for name, x in case.items() if name in TOKEN_INPUTS}, convert)


def on_cpu(case):
    return with_tensors(case, torch.Tensor.cpu)


def fused_slice(x):
    return torch.cat([x, x, x], -1)[..., x.shape[-1] : 2 * x.shape[-1]]


def between_nans(x):
    """Every row is a slice, so that a read past its end shows even where it is multiplied by zero."""
    nans = torch.full_like(x, torch.nan)
    return torch.cat([nans, x, nans], -1)[..., x.shape[-1] : 2 * x.shape[-1]]


def misaligned(x):
    return torch.cat([x[..., :1], x], -1)[..., 1:]


def shifted(x):
    """Contiguous, but one element past an aligned address."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x.detach())


def reversed_dimensions(x):
    order = list(range(x.ndim))[::-1]
    return x.permute(order).contiguous().permute(order)


def time_innermost(x):
    return x.transpose(1, -1).contiguous().transpose(1, -1) if x.ndim > 1 else x


def at_the_end(x, *sizes):
    whole = x.new_zeros(*sizes, *x.shape[2:])
    whole[-1:, -x.shape[1] :] = x
    return whole


@contextlib.contextmanager
def poisoned_memory():
    """Fill what `torch.empty` returns with NaN, so that a read or a result that nothing wrote shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def named_outputs(outputs):
    """Those that are not None, from a dict or from the pair "out" and "state"."""
    pairs = outputs.items() if isinstance(outputs, dict) else zip(("out", "state"), outputs, strict=True)
    return {name: y for name, y in pairs if y is not None}


def exact_in_every_type(x):
    """So that an op and the oracle get the very same."""
    return x.bfloat16().half()


def results(function, case, backward=True, upstream=None):
    """The named outputs, and each floating input's gradient as "d<name>".

    `upstream` holds the gradients of those outputs that the loss uses. By default it uses all, with seeded ones.
    """
    case = converted(case, lambda x: x.detach().requires_grad_(backward))
    named = named_outputs(function(**case))
    gradients = {}
    if backward:
        if upstream is None:
            randn = sampler(99)
            upstream = {name: exact_in_every_type(randn(*y.shape)) for name, y in named.items()}
        leaves = {name: x for name, x in case.items() if is_float(x)}
        loss = sum(x.flatten()[:0].sum() for x in leaves.values())  # ties in the inputs that an empty case never reads
        live = [(named[name], dy.to(named[name])) for name, dy in upstream.items() if named[name].requires_grad]
        found = torch.autograd.grad(
            [loss, *(y for y, _ in live)], list(leaves.values()), [None, *(dy for _, dy in live)]
        )
        gradients = {f"d{name}": dx for name, dx in zip(leaves, found, strict=True)}
    return {name: y.detach() for name, y in named.items()} | gradients


def guarded_results(function, case, backward=True, upstream=None):
    """`results` in poisoned memory, from an op that must leave its inputs alone."""
    before = with_tensors(case, torch.clone)
    with poisoned_memory():
        found = results(function, case, backward, upstream)
    assert all(torch.equal(x, before[name]) for name, x in case.items() if torch.is_tensor(x))
    return found


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-300)).item()


def assert_close(actual, expected, bound, name="result"):
    assert actual.shape == expected.shape, name
    assert relative_error(actual, expected) <= bound, f"{name}: {relative_error(actual, expected):.2e} > {bound}"
    if expected.numel():
        peak = (actual.double() - expected).abs().max()
        assert peak <= PEAK_FACTOR * bound * expected.abs().max(), f"{name}: one element is off by {peak:.2e}"


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    differing = [name for name in expected if not torch.equal(actual[name], expected[name])]
    assert differing == [], f"other bits in {differing}"


def assert_all_close(actual, expected, dtype):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], BOUNDS[dtype][name.startswith("d")], name)


def check(function, oracle, case, backward=True):
    """Hold an op to its promised accuracy, and to leaving its inputs alone. Returns its `results`."""
    actual = guarded_results(function, case, backward)
    dtype = next(iter(case.values())).dtype
    assert actual["out"].dtype == dtype
    assert_all_close(actual, results(oracle, converted(case, torch.Tensor.double), backward), dtype)
    return actual
