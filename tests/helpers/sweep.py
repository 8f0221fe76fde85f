"""Random calls of every op, each held to the oracle on poisoned memory.

A function here draws what an op's kernels are compiled for, and then yields after each of its calls, which differ in
lengths and values. The first is short enough for the interpreter.
"""

from functools import partial
from unittest import mock

import torch

from helpers import dsa_cases as dsa
from helpers import flashmla_cache, oracle
from helpers import hc_cases as hc
from helpers.cases import (
    check,
    conv_case,
    merge_case,
    norm_case,
    poisoned_memory,
    remembering,
    sampler,
    with_pair,
    with_tensors,
)
from helpers.delta_checks import check_merge, check_pool_call, check_summary, check_update
from helpers.delta_rules import COMBA, GDN, KDA
from helpers.draws import WithPlacedGradients
from helpers.serving import POOL_SIZE, check_served
from helpers.support import DEVICE, gattn

# The fewest and most tokens of each call.
TOKENS = [(24, 80), (24, 200), (200, 400), (400, 700)]
DECODED_TOKENS = [(1, 3), (1, 1), (2, 16), (17, 40)]
# On either side of each count at which the launches change.
HC_TOKENS = [(1, 4), (5, 64), (65, 1024), (1025, 3000)]
DSA_QUERIES_AND_KEYS = [((1, 3), (130, 200)), ((1, 16), (200, 800)), ((129, 160), (130, 300)), ((129, 160), (300, 800))]


def delta_options(draw, as_in_a_model):
    options = {"heads": draw.randint(1, 2), "group": draw.choice([1, 1, 1, 2, 3]), "state_v_first": draw.chance(0.3)}
    options["scale"] = draw.choice([None, draw.uniform(-1, 1)])
    if as_in_a_model:
        return options | {"K": 128, "V": draw.choice([128, 16 * draw.randint(1, 16)]), "dtype": torch.bfloat16}
    sizes = {"K": draw.size(16, 256), "V": draw.size(16, 256), "dtype": draw.dtype()}
    return options | sizes | {"use_qk_l2norm_in_kernel": draw.chance(0.6)}


def left_out(draw, *names):
    return {name: None for name in names if draw.chance(0.3)}


def kda_extras(draw):
    """Options for `kda_case`, and changes to what it returns."""
    options = {}
    if draw.chance(0.4):
        options |= {"use_gate_in_kernel": True, "lower_bound": draw.choice([None, -5.0, -30.0])}
        options |= left_out(draw, "dt_bias") | (left_out(draw, "A_log") if options["lower_bound"] else {})
    return options | beta_options(draw), left_out(draw, "initial_state")


def beta_options(draw):
    return {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": draw.chance(0.4)} if draw.chance(0.4) else {}


def gdn_extras(draw):
    options = {"use_gate_in_kernel": True} | left_out(draw, "dt_bias") if draw.chance(0.4) else {}
    return options | beta_options(draw), left_out(draw, "initial_state")


def comba_extras(draw):
    return {}, left_out(draw, "initial_state", "p", "beta")


def with_strong_gates(case, seed):
    g, chosen = case["g"].clone(), sampler(seed)(*case["g"].shape)
    for threshold, gate in [(1.6, -6), (1.9, -1000), (2.2, -torch.inf)]:
        g[chosen > threshold] = gate
    return case | {"g": g}


def with_types(case, types):
    return case | {name: case[name].to(dtype) for name, dtype in types.items() if case.get(name) is not None}


def rows_or_documents(draw, make):
    """A function of the length, which makes a case with that many tokens in each row."""
    packed, batch = draw.chance(0.5), draw.randint(1, 2)

    def make_case(length):
        if not packed:
            return make(batch=batch, length=length, seed=draw.seed_of_values())
        count = draw.randint(1, 2 + length // 60)
        case = make(lengths=[length] + [0] * (count - 1), seed=draw.seed_of_values())
        return case | {"cu_seqlens": draw.boundaries(length, count)}

    return make_case


def delta_rule(rule, draw_extras, draw, chunked):
    op = rule.chunk if chunked else rule.recurrent
    options, (extras, changes) = delta_options(draw, draw.as_in_a_model()), draw_extras(draw)
    make_case = rows_or_documents(draw, partial(rule.case, output_final_state=draw.chance(0.7), **options, **extras))
    types = {name: draw.dtype_beside(options["dtype"]) for name in ("g", "beta", "initial_state")}
    strong = "use_gate_in_kernel" not in extras and draw.chance(0.3)
    segments = gattn.ops.common.segments
    shortest_span = 1 if draw.chance(0.3) else segments.MIN_SEGMENT_CHUNKS  # with 1, even four chunks get segments
    for tokens in TOKENS if chunked else DECODED_TOKENS:
        case = make_case(draw.length(*tokens) if chunked else draw.randint(*tokens))
        case = with_types((with_strong_gates(case, draw.seed_of_values()) if strong else case) | changes, types)
        with mock.patch.object(segments, "MIN_SEGMENT_CHUNKS", shortest_span):
            found = check(WithPlacedGradients(op, draw), rule.oracle, draw.placed(case), backward=chunked)
        yield found


def state_pool(rule, draw):
    """Two sequences take distinct indices into a pool of 8 states, with padding here and there."""
    sizes = {"K": draw.size(16, 256), "V": draw.size(16, 256), "group": draw.randint(1, 2)}
    form, values_first, dtype = (
        draw.choice(["one slot", "a slot a token", "speculative"]),
        draw.chance(0.5),
        draw.dtype(),
    )
    for _ in DECODED_TOKENS:
        lengths = [draw.randint(1, 3), draw.randint(0, 3)]
        slots = [draw.choice([-1, 8]) if draw.chance(0.15) else slot for slot in draw.sample(range(8), 6)]
        slots = slots[:2] if form == "one slot" else [slots[:3], slots[3:]]
        accepted = [draw.randint(0, 4) for _ in lengths] if form == "speculative" else None
        print("A call with", lengths, slots, accepted, values_first, dtype, sizes)
        yield check_pool_call(rule, lengths, slots, accepted, values_first, dtype, **sizes)


def served_prefill(rule, draw):
    """A pool, positions or both. Most positions start a chunk, and some repeat."""
    options, use = delta_options(draw, draw.as_in_a_model()), draw.choice(["pool", "positions", "both"])
    make_case, pool_type = rows_or_documents(draw, partial(rule.case, **options)), draw.dtype_beside(options["dtype"])
    segments = gattn.ops.common.segments
    shortest_span = 1 if draw.chance(0.3) else segments.MIN_SEGMENT_CHUNKS
    for tokens in TOKENS:
        case = draw.placed(make_case(draw.length(*tokens)))
        spans, length = oracle.spans(case["q"], case.get("cu_seqlens")), case["q"].shape[1]
        starts = [row * length + token for row, start, end in spans for token in range(start, end, 64)]
        positions = None if use == "pool" else draw.choices([*starts, -1, draw.randint(0, 2 * length)], k=5)
        slots = None if use == "positions" else draw.sample(range(-1, max(POOL_SIZE + 1, len(spans))), len(spans))
        print("  and with", slots, positions, pool_type)
        with mock.patch.object(segments, "MIN_SEGMENT_CHUNKS", shortest_span):
            found = check_served(rule, case, slots, positions, pool_type, draw.index_type)
        yield found


def summary(rule, draw):
    """A transition that had decayed to nothing would have no relative accuracy."""
    make_case = rows_or_documents(draw, partial(rule.case, **delta_options(draw, draw.as_in_a_model())))
    for tokens in TOKENS:
        yield check_summary(rule, draw.placed(remembering(make_case(draw.length(*tokens)))))


def merge(draw):
    sizes = {"heads": draw.randint(1, 2), "K": draw.size(16, 256), "V": draw.size(16, 256), "N": draw.randint(1, 2)}
    changes, reverse = left_out(draw, "initial_state"), draw.chance(0.5)
    for steps in (2, 1, 3, 4):
        yield check_merge(draw.placed(merge_case(steps, seed=draw.seed_of_values(), **sizes) | changes), reverse)


def conv_options(draw):
    options = {"D": draw.size(8, 1500), "W": draw.choice([4, draw.size(1, 16)]), "dtype": draw.dtype()}
    return options | {"activation": draw.choice([None, "silu", "swish"])} | left_out(draw, "bias")


def conv(draw):
    options = conv_options(draw) | left_out(draw, "residual", "initial_state")
    make_case = rows_or_documents(draw, partial(conv_case, output_final_state=draw.chance(0.7), **options))
    types = dict.fromkeys(["weight", "bias"], draw.dtype_beside(options["dtype"]))
    for tokens in TOKENS:
        case = with_types(make_case(draw.length(*tokens)), types)
        yield check(WithPlacedGradients(gattn.causal_conv1d, draw), oracle.conv, draw.placed(case))


def conv_update(draw):
    options = conv_options(draw)
    kept = draw.choice([options["W"] - 1, options["W"], draw.randint(options["W"], 64)])
    for tokens in DECODED_TOKENS:
        shape = (draw.randint(2, 4), draw.randint(*tokens), options["D"])
        yield check_update(shape, shape[0], kept, place=draw.placed, **options)


def norm(draw):
    inner = [draw.randint(1, 5) for _ in range(draw.randint(0, 2))] + [draw.size(8, 4096)]
    options = {"dtype": draw.dtype(), "activation": draw.choice(["swish", "silu", "sigmoid"])}
    options |= {"prenorm": draw.chance(0.5), "residual_in_fp32": draw.chance(0.5), "eps": draw.choice([0, 1e-6, 0.1])}
    options |= left_out(draw, "weight") | dict.fromkeys(draw.sample(["bias", "residual"], draw.randint(0, 2)))
    types = {name: draw.dtype_beside(options["dtype"]) for name in ("g", "weight", "bias", "residual")}
    op = WithPlacedGradients(with_pair(gattn.rms_norm_gated), draw)
    for rows in [(1, 3), *TOKENS[1:]]:
        case = with_types(norm_case((draw.randint(*rows), *inner), seed=draw.seed_of_values(), **options), types)
        yield check(op, with_pair(oracle.rms_norm_gated), draw.placed(case))


def hyper_connection(op, draw):
    form = draw.choice([form for form in hc.FORMS.values() if form.op == op])
    if draw.as_in_a_model():
        options = {"n": 4, "D": 128 * draw.randint(1, 12), "dtype": torch.bfloat16}
    else:
        options = {"n": draw.randint(2, 8), "D": draw.size(16, 1500), "dtype": draw.dtype()}
    if form.projects:
        options |= {"eps": 10 ** draw.uniform(-8, -1), "norm_eps": 10 ** draw.uniform(-8, 0)}
    if form.projects and op != "hc_head":
        options |= {"sinkhorn_iters": draw.randint(2, 20), "post_scale": draw.uniform(0.5, 2)}
        options["post_eps"] = draw.choice([0.0, 0.125])
    types = dict.fromkeys(hc.PARAMETERS, draw.choice([torch.float32, draw.dtype_beside(options["dtype"])]))
    batch = draw.choice([(), (1,), (2,)])
    for tokens in HC_TOKENS:
        leading = (*batch, -(-draw.randint(*tokens) // max([1, *batch])))
        case = with_types(form.case(leading, seed=draw.seed_of_values(), **options), types)
        yield hc.check_hc(WithPlacedGradients(form, draw), draw.placed(case))


def growing_cases(draw, form, **options):
    for queries, keys in DSA_QUERIES_AND_KEYS:
        yield form.case(draw.randint(*queries), N=draw.length(*keys), seed=draw.seed_of_values(), **options)


def page_size(draw):
    return draw.choice([None, None, 64, draw.size(1, 64)])


def indexer(form, draw):
    if draw.as_in_a_model():
        options = {"H": draw.choice([16, 32, 64]), "D": 128, "dtype": draw.choice([dsa.FP8, torch.bfloat16])}
    else:
        options = {"H": draw.size(1, 130), "D": draw.size(8, 256), "dtype": draw.choice([dsa.FP8, draw.dtype()])}
    options |= {"page": page_size(draw)} | ({"topk": draw.size(1, 600)} if form is dsa.INDEXER_TOPK else {})
    shared_table = draw.chance(0.5)  # as in a prefill, whose queries are then scored in groups
    for case in growing_cases(draw, form, **options):
        case = draw.placed(case)
        if shared_table:
            case = with_tensors(case, lambda x: x[:1].expand(x.shape), ["block_table"])
        yield dsa.check_any(form, case)


def topk(draw):
    options = {"topk": draw.size(1, 5000), "dtype": draw.dtype()} | left_out(draw, "starts", "ends")
    for rows, columns in [((1, 3), 3000), ((1, 3), 300_000), ((4, 64), 20_000), ((265, 300), 20_000)]:
        case = dsa.TOPK.case(draw.randint(*rows), N=draw.length(16, columns), seed=draw.seed_of_values(), **options)
        yield dsa.check_topk(draw.placed(case))


def quantize(draw):
    options = {"H": draw.size(1, 16), "D": draw.size(1, 5000), "dtype": draw.dtype()}
    for queries, _ in DSA_QUERIES_AND_KEYS:
        case = dsa.QUANTIZE.case(draw.randint(*queries), seed=draw.seed_of_values(), **options)
        yield dsa.check_any(dsa.QUANTIZE, draw.placed(case))


def write_fp8(draw):
    (width, size), dtype = draw.choice([(576, 656), (512, 584)]), draw.dtype()
    page, has_rope = draw.size(2, 64), draw.chance(0.5)
    for queries, _ in DSA_QUERIES_AND_KEYS:
        count, randn = draw.randint(*queries), sampler(draw.seed_of_values())
        cache = torch.zeros(count // page + 2, page, size, dtype=torch.uint8, device=DEVICE)
        keys, rows = randn(count, width).to(dtype), len(cache) * page
        positions = torch.tensor(draw.sample(range(-1, rows), count), device=DEVICE)
        parts = {"kv": keys[:, :-64], "k_rope": keys[:, -64:]} if has_rope else {"kv": keys}
        with poisoned_memory():
            gattn.write_fp8_cache(cache=cache, **draw.placed(parts | {"positions": positions}))
        expected = keys.new_zeros(rows, width, dtype=torch.float64)
        expected[positions[positions >= 0]] = keys[positions >= 0].double()
        flashmla_cache.assert_rounded(flashmla_cache.unpacked(cache).flatten(0, 1), expected)
        yield


def attention_sizes(draw):
    if draw.as_in_a_model():
        D, R = draw.choice([(576, 0), (576, 64), (512, 0)])
        return {"H": draw.choice([16, 32, 64, 128]), "D": D, "R": R, "dtype": torch.bfloat16}
    R = draw.choice([0, draw.size(4, 128)])
    return {"H": draw.size(1, 130), "D": draw.size(8, 512 if R else 640) + R, "R": R, "dtype": draw.dtype()}


def attention(draw):
    options = attention_sizes(draw) | {"topk": draw.size(16, 600), "page": page_size(draw)}
    D, window = options["D"], draw.choice([0, 0, draw.size(16, 300)])
    options["value_dim"] = 512 if D in (512, 576) else draw.choice([None, draw.randint(D // 2, D)])
    # A sink's gradient is one sum of both signs for each head, and has relative accuracy only over several.
    options |= {"sink": options["H"] >= 8 and draw.chance(0.4), "return_lse": draw.chance(0.5)}
    options |= {"scale": draw.choice([None, draw.uniform(0.5, 1.5) * D**-0.5]), "window": window}
    options |= left_out(draw, "indices") if window else {}
    deterministic, form = draw.chance(0.25), WithPlacedGradients(dsa.ATTENTION, draw)
    for case in growing_cases(draw, form, **options):
        yield dsa.check_dsa(form, draw.placed(case), deterministic=deterministic)


def attention_on_fp8_cache(draw):
    options = {"H": draw.size(1, 130), "D": draw.choice([576, 512]), "topk": draw.size(16, 600)}
    options |= {"page": draw.choice([64, 64, draw.size(1, 64)]), "paged": draw.chance(0.5), "sink": draw.chance(0.4)}
    options |= {"dtype": torch.bfloat16 if draw.as_in_a_model() else draw.dtype(), "window": draw.choice([0, 128])}
    for queries, keys in DSA_QUERIES_AND_KEYS:
        N = -(-draw.length(*keys) // options["page"]) * options["page"]
        case = dsa.FP8_ATTENTION.case(draw.randint(*queries), N=N, seed=draw.seed_of_values(), **options)
        yield dsa.check_on_fp8_cache(draw.placed(case))


def loss(draw):
    options = attention_sizes(draw) | {"topk": draw.size(16, 300), "lse": draw.chance(0.5)}
    options |= {"index_heads": draw.size(4, 130), "index_width": draw.choice([128, draw.size(8, 256)])}
    options |= draw.choice([{}, {}, {"group": 1}, {"group": 2}, {"window": options["topk"]}])
    deterministic, form = draw.chance(0.25), WithPlacedGradients(dsa.LOSS, draw)
    for case in growing_cases(draw, form, **options):
        yield dsa.check_dsa(form, draw.placed(case), deterministic=deterministic)


# By family and op. Those that take the longest to compile come first, so that the cores finish together.
SWEEP = {
    ("KDA", "chunk_kda"): partial(delta_rule, KDA, kda_extras, chunked=True),
    ("Comba", "chunk_comba"): partial(delta_rule, COMBA, comba_extras, chunked=True),
    ("Gated delta rule", "chunk_gated_delta_rule"): partial(delta_rule, GDN, gdn_extras, chunked=True),
    **{("Hyper-connections", op): partial(hyper_connection, op) for op in hc.OUTPUTS},
    ("DSA", "sparse_attention"): attention,
    ("DSA", "sparse_attention, fp8 cache"): attention_on_fp8_cache,
    ("DSA", "indexer_kl_loss"): loss,
    ("KDA", "chunk_kda, served"): partial(served_prefill, KDA),
    ("Comba", "chunk_comba, served"): partial(served_prefill, COMBA),
    ("Gated delta rule", "chunk_gated_delta_rule, served"): partial(served_prefill, GDN),
    ("KDA", "kda_summary"): partial(summary, KDA),
    ("Comba", "comba_summary"): partial(summary, COMBA),
    ("Gated delta rule", "gated_delta_rule_summary"): partial(summary, GDN),
    ("KDA", "causal_conv1d"): conv,
    ("DSA", "indexer_topk"): partial(indexer, dsa.INDEXER_TOPK),
    ("DSA", "indexer_logits"): partial(indexer, dsa.LOGITS),
    ("DSA", "topk_indices"): topk,
    ("DSA", "quantize_fp8"): quantize,
    ("DSA", "write_fp8_cache"): write_fp8,
    ("KDA", "merge_summaries"): merge,
    ("KDA", "rms_norm_gated"): norm,
    ("KDA", "causal_conv1d_update"): conv_update,
    ("KDA", "fused_recurrent_kda"): partial(delta_rule, KDA, kda_extras, chunked=False),
    ("Comba", "fused_recurrent_comba"): partial(delta_rule, COMBA, comba_extras, chunked=False),
    ("Gated delta rule", "fused_recurrent_gated_delta_rule"): partial(delta_rule, GDN, gdn_extras, chunked=False),
    ("KDA", "fused_recurrent_kda, pool"): partial(state_pool, KDA),
    ("Comba", "fused_recurrent_comba, pool"): partial(state_pool, COMBA),
    ("Gated delta rule", "fused_recurrent_gated_delta_rule, pool"): partial(state_pool, GDN),
}
