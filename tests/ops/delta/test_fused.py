"""The fused kernels' paths, on Hopper or with `--emulate-gluon`, which is how test_hopper.py runs them with no GPU.

Each variant of them takes some seconds to compile, so most tests share `packed_case`'s sizes.
"""

import itertools
import logging
import random

import pytest
import torch

from helpers.cases import (
    BOUNDS,
    TOKEN_INPUTS,
    assert_close,
    assert_same_bits,
    between_nans,
    converted,
    guarded_results,
    relative_error,
    remembering,
    results,
    sampler,
)
from helpers.delta_calls import FUSED, GDN_FUSED, similar_keys_case
from helpers.delta_rules import COMBA, GDN, KDA, each_fused_gate_rule, each_rule, each_scalar_gate_rule
from helpers.serving import check_served
from helpers.support import DEVICE, IS_HOPPER, forget_plans, gattn, without_gluon

segments = gattn.ops.common.segments
ON_GPU = DEVICE == "cuda"
SEGMENT = 256 if ON_GPU else 64  # tokens. A sequence of over three is segmented
# The launches of each path.
PATHS = {"whole": ["scan"], "leading": ["lead", "scan"], "ordinary": ["summary", "scan"]}
thorough = pytest.mark.thorough


@pytest.fixture(autouse=True)
def take(request, monkeypatch):
    """`take(path)` sends long sequences down that path. The test must then launch its kernels, and no others."""
    if not (IS_HOPPER or request.config.option.emulate_gluon):
        pytest.skip("needs a Hopper GPU, or --emulate-gluon")
    forward, expected, launched = gattn.ops.fused.forward.FusedForward, set(), set()
    launch = forward.launch

    def spy(self, o, states, plan, summaries):
        launched.add("scan" if not summaries else "summary" if o is None else "lead")
        if summaries:  # the device decides which sequences are segmented
            assert plan.length == SEGMENT and max(map(len, self.inputs.sequences.ranges())) > plan.longest
        launch(self, o, states, plan, summaries)

    def take(path):
        expected.update(PATHS[path])
        monkeypatch.setattr(segments, "MIN_FUSED_SEGMENT_CHUNKS", SEGMENT // 64)
        monkeypatch.setattr(segments, "MIN_SEGMENT_CHUNKS", SEGMENT // 64 if path == "ordinary" else 10**4)
        monkeypatch.setattr(segments, "BREAK_EVEN", 10**6 if path == "whole" else 3)
        monkeypatch.setattr(segments, "MULTIPROCESSORS", 1000)  # so that many heads don't fill the card
        forget_plans()

    monkeypatch.setattr(forward, "launch", spy)
    yield take
    forget_plans()
    assert launched == expected


def packed_case(rule, lengths, **options):
    return rule.case(lengths=lengths, **{"heads": 2 if ON_GPU else 1, "K": 128, "V": 128} | options)


def assert_forward_right(rule, case, found, bound=BOUNDS[torch.bfloat16][0]):
    expected = results(rule.oracle, converted(case, torch.Tensor.double), backward=False)
    for name in expected:
        assert_close(found[name], expected[name], bound, name)


def check_inference(rule, case):
    found = guarded_results(rule.chunk, case, backward=False)
    assert_forward_right(rule, case, found)
    return found


def check_both_modes(rule, case):
    """Training against the oracle, and inference against its bits."""
    trained, inferred = rule.check(case), guarded_results(rule.chunk, case, backward=False)
    assert_same_bits(inferred, {name: trained[name] for name in inferred})
    return trained


def around_a_long_document():
    """It starts inside a chunk, and its last segment is short. On a GPU a second one follows, of whole segments."""
    return [30, 3 * SEGMENT + 9, 0, *([3 * SEGMENT, 5 * SEGMENT, 70] if ON_GPU else [3])]


@thorough
@each_rule
def test_whole_documents_with_and_without_gradients(rule, take):
    take("whole")
    check_both_modes(rule, packed_case(rule, [3, 0, 330 if ON_GPU else 200, 64]))


@pytest.mark.parametrize("rule", [KDA, pytest.param(COMBA, marks=thorough), GDN], ids=["kda", "comba", "gdn"])
def test_leading_segments_with_and_without_gradients(rule, take):
    take("leading")
    check_both_modes(rule, remembering(packed_case(rule, around_a_long_document())))


@pytest.mark.parametrize("rule", [pytest.param(KDA, marks=thorough), GDN], ids=["kda", "gdn"])
def test_leading_segments_with_a_pool_and_positions(rule, take):
    """Positions inside the leading segment, at the start of each other one, and in a document that is not segmented."""
    take("leading")
    lengths = around_a_long_document()
    positions = [0, 30, 94, *(30 + SEGMENT * n for n in (1, 2, 3)), 31, -1]
    case = remembering(packed_case(rule, lengths, state_v_first=rule is GDN))
    check_served(rule, case, [5, 1, 0, 7, -1, 2][: len(lengths)], positions)


NO_STATES = {"initial_state": None, "output_final_state": False}
AS_GIVEN = {"use_qk_l2norm_in_kernel": False}


@pytest.mark.parametrize(
    ("rule", "path"),
    [(GDN, "leading"), *(pytest.param(*each, marks=thorough) for each in [(KDA, "ordinary"), (COMBA, "whole")])],
    ids=["gdn, leading", "kda, ordinary", "comba, whole"],
)
def test_offsets_padded_with_empty_documents(rule, path, take):
    """Programs past the last document with tokens end at once, and only the long documents get a chain of merges."""
    take(path)
    rule.check(packed_case(rule, around_a_long_document() + [0] * 20, **NO_STATES))


@pytest.mark.parametrize(
    ("rule", "path", "trains", "options"),
    [
        pytest.param(KDA, "leading", False, {"K": 64, "V": 80, "batch": 2, "group": 2} | FUSED, marks=thorough),
        (COMBA, "leading", False, {"K": 96, "V": 192, "initial_state": None}),
        pytest.param(GDN, "leading", True, {"K": 96, "V": 192} | GDN_FUSED | NO_STATES, marks=thorough),
        (KDA, "ordinary", False, {"K": 96, "V": 192, "lengths": [5, 3 * SEGMENT + 70]}),
        pytest.param(COMBA, "ordinary", True, {"K": 64, "V": 80, "heads": 4, "group": 2}, marks=thorough),
        (GDN, "ordinary", False, {"K": 64, "V": 80, "state_v_first": True} | AS_GIVEN),
    ],
    ids=["kda, leading", "comba, leading", "gdn, leading", "kda, ordinary", "comba, ordinary", "gdn, ordinary"],
)
def test_segments_at_other_sizes(rule, path, trains, options, take):
    take(path)
    case = rule.case(**{"length": 3 * SEGMENT + 70, "heads": 1} | options)
    case = case if "use_gate_in_kernel" in options else remembering(case)
    case |= {name: between_nans(case[name]) for name in case.keys() & set("qkpv")}
    rule.check(case) if trains else check_inference(rule, case)


@each_fused_gate_rule
def test_fused_gates_of_grouped_heads(rule, take):
    if ON_GPU:
        pytest.skip("on a GPU, other tests have these options")
    take("whole")
    options = {"A_log": torch.tensor([0.5, -0.5])} | (FUSED | {"group": 2} if rule is KDA else GDN_FUSED)
    check_inference(rule, rule.case(length=70, heads=1, K=64, V=16, **options))


@pytest.mark.parametrize("rule", [pytest.param(KDA, marks=thorough), GDN], ids=["kda", "gdn"])
def test_documents_in_every_order_of_length(rule, take):
    """The programs take the longest first. Two documents have one length."""
    take("whole")
    orders = sorted(set(itertools.permutations([0, 5, 5, 70])))
    for lengths in orders if ON_GPU else orders[3::5]:
        check_inference(rule, packed_case(rule, lengths))


@pytest.mark.parametrize("count", [pytest.param(63, marks=thorough), 64, 65, pytest.param(200, marks=thorough)])
@pytest.mark.parametrize("path", ["whole", "leading"])
def test_about_as_many_documents_as_are_sorted(path, count, take):
    if not ON_GPU and (path, count) not in [("whole", 64), ("leading", 65)]:
        pytest.skip("too slow without a GPU")
    take(path)
    pick = random.Random(count)
    lengths = [pick.randrange(70) if ON_GPU or n % 30 == 0 else 0 for n in range(count - 1)]
    lengths.append(3 * SEGMENT + 1 if path == "leading" else 101)
    for rule in (KDA, COMBA, GDN) if ON_GPU else (GDN,):
        check_inference(rule, packed_case(rule, lengths, **{} if ON_GPU else {"K": 64, "V": 16}))


@pytest.mark.parametrize("path", ["whole", pytest.param("leading", marks=thorough)])
@each_scalar_gate_rule
def test_strong_gates_among_weak_ones(rule, path, take):
    take(path)
    case = packed_case(rule, [3 * SEGMENT + 9 if ON_GPU or path == "leading" else 110, 5])
    draw = sampler(3)(*case["g"].shape)
    for threshold, gate in [(1.2, -6), (1.5, -20), (1.8, -1000), (2.1, -torch.inf)]:
        case["g"][draw > threshold] = gate
    case["g"][:, 64], case["g"][:, 100] = -torch.inf, -torch.inf
    found = check_both_modes(rule, case) if ON_GPU else check_inference(rule, case)
    assert "dg" not in found or not found["dg"][case["g"] <= -1000].any()


@pytest.mark.parametrize("path", ["whole", pytest.param("leading", marks=thorough)])
@each_rule
def test_later_tokens_change_no_earlier_bits(rule, path, take):
    take(path)
    length = 3 * SEGMENT + 9 if ON_GPU or path == "leading" else 60
    case, other = (remembering(packed_case(rule, [length, 2], seed=seed)) for seed in range(2))
    other["g"], other["v"], other["k"] = other["g"] * 1e4, other["v"] * 1e6, other["k"] * 1e3
    other["g"][:, ::5] = -torch.inf
    expected = rule.chunk(**case)[0]
    for boundary in (1, 7, 24, 47, 77, SEGMENT, 2 * SEGMENT + 17) if ON_GPU else (length - 23,):
        changed = {
            name: torch.cat([case[name][:, :boundary], other[name][:, boundary:]], 1)
            for name in TOKEN_INPUTS & case.keys()
        }
        assert torch.equal(rule.chunk(**case | changed)[0][:, :boundary], expected[:, :boundary]), boundary


@pytest.mark.parametrize("beta", [0.99, 1.93])
@pytest.mark.parametrize("rule", [KDA, GDN], ids=["kda", "gdn"])
def test_similar_keys_are_solved_about_as_well_as_by_the_portable_kernels(rule, beta, take):
    """With a solve in bf16, the error at beta = 1.93 is 1.5 times theirs."""
    take("whole")
    case = similar_keys_case(256, 1, beta, rule.case)
    expected, fused = rule.oracle(**case)[0], rule.chunk(**case)[0]
    with without_gluon():
        portable = rule.chunk(**case)[0]
    assert relative_error(fused, expected) < 1.15 * relative_error(portable, expected)


@pytest.mark.parametrize("has_offsets", [True, False], ids=["states", "transitions"])
@pytest.mark.parametrize(
    ("K", "V", "block"), [(128, 32, 8), (128, 32, 16), (96, 80, 32), (64, 16, 8), (64, 16, 16), (64, 48, 32)]
)
def test_the_merge_over_more_steps_than_it_has_stages(K, V, block, has_offsets, monkeypatch, caplog):
    monkeypatch.setattr(gattn.ops.cp.merge, "tf32_block", lambda passed, blocks: block)
    gattn.ops.utils.launch.log_once.cache_clear()
    caplog.set_level(logging.INFO, "gattn")
    steps, draw = 7, sampler(K)
    transitions = 0.9 * torch.eye(K, device=DEVICE) + 0.03 * draw(steps, 2, K, K)
    offsets, first = draw(steps, 2, K, V) * has_offsets, draw(1, 2, K, V)
    states = torch.full((steps + 1, 2, K, V), torch.nan, device=DEVICE)
    sequence, plan = gattn.ops.utils.sequences.Sequences(1, 64 * steps, None), segments.Segments(64, 64, 0)
    chains = gattn.ops.delta.segmented.Chains(
        transitions, offsets if has_offsets else None, states[:-1], sequence, plan, exact=False
    )
    chains.run(range(1), first, states[-1:])
    assert caplog.messages == ["The merge runs the Gluon kernel for Hopper"]
    expected = first[0].double()
    for step in range(steps):
        expected = transitions[step].double() @ expected + offsets[step]
        assert_close(states[step + 1], expected, 1e-3)
    assert torch.equal(states[0], first[0])


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])
@pytest.mark.parametrize(("K", "block"), [(128, 16), (128, 32), (64, 16), (96, 32)])
def test_the_portable_merge_in_tf32(K, block, reverse, monkeypatch):
    monkeypatch.setattr(gattn.ops.cp.merge, "tf32_block", lambda passed, blocks: block)
    steps, draw = 7, sampler(K)
    transitions = 0.9 * torch.eye(K, device=DEVICE) + 0.03 * draw(steps, 2, K, K)
    offsets, first = draw(steps, 2, K, 48), draw(1, 2, K, 48)
    passed, last = torch.full_like(offsets, torch.nan), torch.full_like(first, torch.nan)
    sequence, plan = gattn.ops.utils.sequences.Sequences(1, 64 * steps, None), segments.Segments(64, 64, 0)
    with without_gluon():
        gattn.ops.delta.segmented.Chains(transitions, offsets, passed, sequence, plan, False, reverse).run(
            range(1), first, last
        )
    expected = first[0].double()
    for step in reversed(range(steps)) if reverse else range(steps):
        assert_close(passed[step], expected, 1e-3)
        expected = (transitions[step].mT if reverse else transitions[step]).double() @ expected + offsets[step]
    assert_close(last[0], expected, 1e-3)


def keys_as_given(rule, length, key_length):
    case = packed_case(rule, [length, 3], **AS_GIVEN)
    return case | {name: case[name] * key_length for name in case.keys() & {"k", "p"}}


@each_rule
def test_long_keys_whose_recurrence_outgrows_fp16(rule, take):
    """As long as randn's. No accuracy is promised: rounding errors grow too, to 6e-2 in the portable kernels."""
    take("whole")
    case = keys_as_given(rule, 20, 128**0.5)
    found = guarded_results(rule.chunk, case, backward=False)
    assert_forward_right(rule, case, found, bound=0.1)
    assert found["out"].abs().max() > 1e8


@pytest.mark.parametrize("key_length", [pytest.param(1, marks=thorough), 2**12, pytest.param(2**-12, marks=thorough)])
@each_rule
def test_keys_of_any_length_with_a_beta_to_match(rule, key_length, take):
    """The same recurrence as with unit keys, but neither the keys' products nor beta fit fp16."""
    take("whole")
    case = keys_as_given(rule, 200 if ON_GPU else 70, key_length)
    check_inference(rule, case | {"beta": case["beta"] / key_length**2, "v": case["v"] * key_length})


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["whole", "leading"])
@each_rule
def test_a_full_card_repeats_its_bits(rule, path, take):
    take(path)
    pick = random.Random(0)
    lengths = [pick.randrange(330) for _ in range(200 if path == "whole" else 60)]
    case = packed_case(rule, lengths if path == "whole" else [*(n // 8 for n in lengths), 26 * SEGMENT + 5])
    first = results(rule.chunk, case)
    assert all(x.isfinite().all() for x in first.values())
    for _ in range(5):
        assert_same_bits(results(rule.chunk, case), first)
        assert_same_bits(results(rule.chunk, case, backward=False), {name: first[name] for name in ("out", "state")})


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["whole", "leading"])
@each_rule
def test_inference_allocates_little_beyond_its_results(rule, path, take):
    """The portable forward's terms take 1,024 bytes for each token and head."""
    take(path)
    case, tokens, heads = packed_case(rule, [8000, 192]), 8192, 2
    allowed = 4096  # for indices
    if rule is KDA:  # its gates and triangles in 16 bits, and each chunk's decay and three factors in fp32
        allowed += heads * (tokens * 2 * (128 + 72) + (tokens // 64 + 2) * 4 * (128 + 3 * 64))
    if path == "leading":  # a transition and a state for each row
        allowed += heads * (3 * tokens // SEGMENT // 2) * 2 * 128 * 128 * 4
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    o, state = rule.chunk(**case)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= o.nbytes + state.nbytes + allowed
