"""With the switch on, a part of a call has the bits that it has alone. Each seed draws other sizes and places.

The sizes on a GPU lie on both sides of every choice that the ops otherwise make from the shapes.
"""

import itertools
import random

import pytest
import torch

from helpers import dsa_cases as dsa
from helpers import hc_cases as hc
from helpers.cases import (
    assert_same_bits,
    boundaries,
    conv_case,
    norm_case,
    remembering,
    results,
    with_tensors,
    with_tokens,
)
from helpers.delta_rules import KDA, each_rule
from helpers.promises import BACKEND
from helpers.support import DEVICE, gattn

ON_GPU = DEVICE == "cuda"
SIZE = 128 if ON_GPU else 64  # of a delta rule's heads

pytestmark = pytest.mark.usefixtures("batch_invariant")
each_seed = pytest.mark.parametrize("seed", range(3 if ON_GPU else 1))


def forward(op, case):
    return results(op, case, backward=False)


def parts_of(count, seed):
    pick = random.Random(seed)
    sizes = [size for size in (1, 1, 2, 37, 67, 140, 1500) if size < count]
    return [slice(first, first + size) for size in sizes for first in [pick.randint(0, count - size)]]


def check_each_token(op, case, names, count, seed):
    whole = forward(op, case)
    for part in parts_of(count, seed):
        alone = forward(op, with_tensors(case, lambda x, part=part: x[part].clone(), names))
        assert_same_bits(alone, {name: None if x is None else x[part] for name, x in whole.items()})


def test_the_switch():
    assert gattn.is_batch_invariant()
    gattn.set_batch_invariant(False)
    assert not gattn.is_batch_invariant()
    with pytest.raises(TypeError, match="enabled must be True or False, got str"):
        gattn.set_batch_invariant("on")


@each_seed
@each_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, dsa.on_gpu(torch.float16)], ids=str)
def test_a_sequence_alone_packed_and_in_a_batch(rule, dtype, seed, short_segments):
    pick = random.Random(seed)
    length = pick.randint(5000, 9000) if ON_GPU else 260
    before = pick.choices(range(90 if ON_GPU else 2), k=pick.randint(100, 200) if ON_GPU else 70)
    case = remembering(
        rule.case(lengths=[*before, length, 9], heads=1 + ON_GPU, K=SIZE, V=SIZE, dtype=dtype, seed=seed)
    )
    own, n = slice(sum(before), sum(before) + length), len(before)
    alone = with_tokens(case, lambda x: x[:, own].clone()) | {"initial_state": case["initial_state"][n : n + 1]}
    del alone["cu_seqlens"]
    packed, expected = forward(rule.chunk, case), forward(rule.chunk, alone)
    assert_same_bits({"out": packed["out"][:, own], "state": packed["state"][n : n + 1]}, expected)
    rows = with_tokens(alone, lambda x: torch.cat([x.flip(1), x])) | {
        "initial_state": case["initial_state"][n - 1 : n + 1]
    }
    assert_same_bits({name: x[1:] for name, x in forward(rule.chunk, rows).items()}, expected)

    no_states = {"initial_state": None, "output_final_state": False}  # such a call would join documents
    expected = forward(rule.chunk, alone | no_states)["out"]
    assert torch.equal(forward(rule.chunk, case | no_states)["out"][:, own], expected)
    if ON_GPU:
        assert torch.equal(results(rule.chunk, alone | no_states)["out"], expected)  # in training
        pool = case | {"initial_state": case["initial_state"].clone(), "ssm_state_indices": boundaries([1] * (n + 1))}
        assert_same_bits(forward(rule.chunk, pool), packed)
    for found, summary in zip(rule.summary(**case), rule.summary(**alone), strict=True):
        assert torch.equal(found[n : n + 1], summary)


@each_rule
def test_results_and_gradients_stay_right(rule, short_segments):
    rule.check(remembering(rule.case(lengths=[3, 2000 if ON_GPU else 200] + [0] * 66, heads=1, K=SIZE, V=SIZE)))


def test_a_backward_and_a_compiled_graph_follow_their_forward(short_segments):
    case = remembering(KDA.case(length=2000 if ON_GPU else 200, heads=1, K=SIZE, V=SIZE))
    graph, expected = torch.compile(KDA.chunk, fullgraph=True, backend=BACKEND), results(KDA.chunk, case)

    def then_off(**inputs):
        outputs = KDA.chunk(**inputs)
        gattn.set_batch_invariant(False)
        return outputs

    assert_same_bits(results(graph, case), expected)
    assert_same_bits(results(then_off, case), expected)
    segmented = results(graph, case)
    assert_same_bits(segmented, results(KDA.chunk, case))
    assert not torch.equal(segmented["state"], expected["state"])


def test_context_parallelism_is_refused():
    with pytest.raises(ValueError, match="cp_context can't be batch-invariant"):
        KDA.chunk(**KDA.case(lengths=[4]), cp_context=object())


@each_seed
@each_rule
@pytest.mark.parametrize("states", ["none", "fp32", "a bf16 pool"])
def test_a_recurrent_op_over_any_calls(rule, states, seed):
    pick, length = random.Random(seed), 24 if ON_GPU else 6
    case = rule.case(batch=3, length=length, heads=1, K=SIZE, V=SIZE, seed=seed, state_v_first=seed == 1)

    def run(edges, rows):
        state, outputs = None if states == "none" else case["initial_state"][rows].clone(), []
        state = state.bfloat16() if states == "a bf16 pool" else state
        for start, end in itertools.pairwise(edges):
            part = with_tokens(case, lambda x, start=start, end=end: x[rows, start:end]) | {"initial_state": state}
            o, state = rule.recurrent(**part, inplace_final_state=states == "a bf16 pool")
            outputs.append(o[-1])
        return {"o": torch.cat(outputs), "state": state[-1]}

    expected = run([0, length], slice(None))
    assert_same_bits(run([0, *sorted(pick.sample(range(1, length), 3)), length], slice(None)), expected)
    assert_same_bits(run(range(length + 1), slice(2, 3)), expected)


@each_seed
def test_the_convolution_and_the_norm(seed):
    case = conv_case(lengths=[5, 21, 3], D=512 if ON_GPU else 48, seed=seed)
    alone = with_tokens(case, lambda x: x[:, 5:26]) | {"cu_seqlens": None, "initial_state": case["initial_state"][1:2]}
    expected, cache = gattn.causal_conv1d(**case)[0][:, 5:26], alone["initial_state"].clone()
    assert torch.equal(gattn.causal_conv1d(**alone)[0], expected)

    def update(cache, part):
        inputs = alone["x"][:, part], cache, alone["residual"][:, part], case["weight"], case["bias"], "silu"
        return gattn.causal_conv1d_update(*inputs)[0]

    expected = update(cache.clone(), slice(None))
    for part in (slice(0, 1), slice(1, 8), slice(8, 21)):
        assert torch.equal(update(cache, part), expected[:, part])
    count = 300 if ON_GPU else 5
    check_each_token(gattn.rms_norm_gated, norm_case((count, 3, 128), seed=seed), ["x", "g", "residual"], count, seed)


@each_seed
@hc.each("pre", "post_pre", on_gpu=["post", "head", "post_pre, no comb"])
def test_each_token_of_the_hyper_connections(form, seed):
    count = 5000 if ON_GPU else 3
    case = form.case(count, D=4096 if ON_GPU else 80, seed=seed)
    check_each_token(form, case, hc.TOKEN_INPUTS, count, seed)
    if not ON_GPU:
        hc.check_hc(form, case)


INDEXER = {"H": 64, "D": 128, "N": 20032} if ON_GPU else {}
LATENT = dsa.LATENT | {"N": 4096, "topk": 2048} if ON_GPU else {"N": 400, "topk": 300}
DSA_CALLS = {
    "logits": (dsa.LOGITS, INDEXER),
    "paged fp8 logits": (dsa.LOGITS, INDEXER | {"dtype": dsa.FP8, "page": 16}),
    "indexer_topk": (dsa.INDEXER_TOPK, INDEXER),
    "attention, 128 heads": (dsa.ATTENTION, LATENT | {"H": 128 if ON_GPU else 17}),
    "attention, 16 heads and a window": (dsa.ATTENTION, LATENT | {"window": 130, "sink": True, "page": 16}),
    "portable attention": (dsa.ATTENTION, LATENT | {"H": 20, "D": 192, "value_dim": 128}),
    "fp8 cache": (dsa.FP8_ATTENTION, {"H": 64 if ON_GPU else 2, "N": 1024, "topk": 512 if ON_GPU else 130}),
    "loss": (dsa.LOSS, {"lse": True} | (dsa.LOSSES["deepseek_v32"] if ON_GPU else {})),
    "ranged loss": (dsa.LOSS, {"lse": True, "window": 70}),
}


@each_seed
@pytest.mark.parametrize("name", DSA_CALLS)
def test_each_query_of_dsa(name, seed):
    (form, sizes), count = DSA_CALLS[name], 300 if ON_GPU else 2
    check_each_token(form, form.case(count, seed=seed, **sizes), dsa.QUERY_INPUTS, count, seed)


@each_seed
def test_a_decode_step_has_a_prefills_bits(seed):
    """Its cache ends at its own token, and its list of indices has less padding."""
    count = 300 if ON_GPU else 3
    case = dsa.ATTENTION.case(count, seed=seed, **LATENT | {"H": 64 if ON_GPU else 2})
    case["indices"] = case["indices"].where(case["indices"] < 150, -1).sort(descending=True).values
    step = case | {"q": case["q"][1:2], "indices": case["indices"][1:2, :150], "kv": case["kv"][:150]}
    assert_same_bits(forward(dsa.ATTENTION, step), {name: x[1:2] for name, x in forward(dsa.ATTENTION, case).items()})
