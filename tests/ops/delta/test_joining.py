"""Offsets with very many documents, empty or not, in calls that have no states."""

import pytest
import torch

from helpers import oracle
from helpers.cases import assert_same_bits, boundaries, check, comba_case, gdn_case, kda_case, results
from helpers.delta_calls import GDN_FUSED
from helpers.delta_rules import GDN, each_fused_gate_rule, each_rule
from helpers.promises import check_fullgraph, check_no_host_sync, check_replay
from helpers.support import gattn

STATELESS = {"initial_state": None, "output_final_state": False}
BOUNDED_GATE = {"use_gate_in_kernel": True, "lower_bound": -0.1, "A_log": None}
each_op = pytest.mark.parametrize(
    ("op", "expected_op", "make"),
    [
        pytest.param(gattn.chunk_kda, oracle.kda, lambda **sizes: kda_case(**sizes | BOUNDED_GATE), id="kda"),
        pytest.param(gattn.chunk_comba, oracle.comba, comba_case, id="comba"),
        pytest.param(GDN.chunk, GDN.oracle, lambda **sizes: gdn_case(heads=1, group=2, **sizes), id="gdn"),
        pytest.param(
            gattn.chunk_kda,
            oracle.kda,
            lambda **sizes: kda_case(K=128, V=128, **sizes),
            id="Gluon",
            marks=pytest.mark.gpu,
        ),
    ],
)


@pytest.fixture
def at_most_three(monkeypatch):
    monkeypatch.setattr(gattn.ops.delta.joining, "NEVER_JOINED", 3)


def kept_bytes(op, case):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        op(**case | {"q": case["q"].requires_grad_()})
    return sum(sizes)


@each_op
def test_empty_documents_change_no_bit(op, expected_op, make, at_most_three):
    case = make(lengths=[70, 5, 20], **STATELESS)
    padded = case | {"cu_seqlens": boundaries([0, 0, 70] + [0] * 2100 + [5, 20] + [0] * 3000)}
    assert_same_bits(results(op, padded), results(op, case))


@each_rule
def test_empty_documents_cost_a_bounded_number_of_chunks(rule, at_most_three):
    op, case = rule.chunk, rule.case(lengths=[70, 5, 20], **STATELESS)
    padded = case | {"cu_seqlens": boundaries([70, 5, 20] + [0] * 1000)}
    assert kept_bytes(op, padded) == kept_bytes(op, case) + 1000 * case["cu_seqlens"].itemsize


@pytest.mark.parametrize("lengths", [[1] * 9, [5, 0, 59, 64, 1, 0, 70, 3, 17, 2], [0] * 5], ids=str)
@each_op
def test_joined_documents_stay_apart(op, expected_op, make, lengths, at_most_three):
    case = make(length=sum(lengths) + 7, **STATELESS) | {"cu_seqlens": boundaries(lengths, start=3)}
    found = check(op, expected_op, case)
    assert not found["dg"][:, case["cu_seqlens"][:-1]].any()  # a document's first gate acts on a state of zero


def test_joined_documents_stay_apart_under_gdns_fused_gate(at_most_three):
    """A gate of exactly 0 at a document's first token must not hide its reset."""
    case = gdn_case(length=80, **STATELESS, **GDN_FUSED) | {"cu_seqlens": boundaries([5, 0, 40, 1, 25, 2], start=3)}
    firsts = case["cu_seqlens"][:-1]
    case["g"][:, firsts[3:]] = -1e4
    assert not GDN.check(case)["dg"][:, firsts].any()


@each_op
def test_a_joined_document_has_no_effect_on_the_next(op, expected_op, make, at_most_three):
    case = make(lengths=[9, 30, 4, 4, 40, 1], **STATELESS)
    changed = case | {"v": torch.cat([case["v"][:, :9] * 1e6, case["v"][:, 9:]], 1)}
    assert torch.equal(op(**changed)[0][:, 9:], op(**case)[0][:, 9:])


@each_op
def test_a_call_with_states_joins_nothing(op, expected_op, make, at_most_three):
    case = make(lengths=[3, 0, 2, 5, 1])
    check(op, expected_op, case | {"initial_state": None})
    check(op, expected_op, case | {"output_final_state": False})


@each_fused_gate_rule
def test_joined_documents_can_be_segmented(rule, at_most_three, short_segments):
    rule.check(rule.case(lengths=[150, 170, 3, 4], heads=1, **STATELESS))


@each_fused_gate_rule
def test_a_joined_call_compiles_whole(rule, at_most_three):
    check_fullgraph(rule.chunk, rule.case(lengths=[3, 0, 2, 5, 1], **STATELESS), backward=True)


@pytest.mark.gpu
@each_op
def test_a_captured_step_replays_with_more_or_fewer_documents(op, expected_op, make):
    def case_of(seed):
        count = [2, 64, 500][seed]
        return make(length=2000, seed=seed, **STATELESS) | {
            "cu_seqlens": boundaries([2000 // count] * count + [0] * (500 - count))
        }

    check_replay(op, case_of, backward=True)
    check_no_host_sync(op, case_of(2), backward=True)
    check(op, expected_op, case_of(2))
