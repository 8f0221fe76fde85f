"""What a delta rule keeps between its forward and its backward."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from helpers.cases import assert_same_bits, converted, misaligned, results, with_tensors
from helpers.delta_calls import FUSED, GDN_FUSED
from helpers.delta_rules import COMBA, GDN, KDA, each_rule
from helpers.support import DEVICE, IS_HOPPER, gattn

kept = gattn.ops.delta.kept
FAMILIES = {"kda": gattn.ops.kda.family.KDA, "gdn": gattn.ops.gated_delta_rule.family.GATED_DELTA_RULE}
# For each token and head, beyond its inputs, fla keeps T in bf16, and for KDA the scores too.
FLA_BYTES = {"kda": 256, "gdn": 128}


def saved_by(op, case):
    tensors = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: tensors.append(x) or x, lambda x: x):
        op(**case)
    return tensors


@pytest.mark.parametrize(
    ("rule", "options"),
    [(KDA, {}), (KDA, FUSED | {"A_log": torch.zeros(2, device=DEVICE)}), (COMBA, {}), (GDN, {}), (GDN, GDN_FUSED)],
    ids=["kda", "kda, fused", "comba", "gdn", "gdn, fused"],
)
def test_a_short_call_keeps_its_inputs_and_little_else(rule, options):
    case = converted(rule.case(length=64, **options), torch.Tensor.requires_grad_)
    given = {x.data_ptr(): name for name, x in case.items() if torch.is_tensor(x)}
    saved = {x.data_ptr(): x.untyped_storage().nbytes() for x in saved_by(rule.chunk, case)}
    has_terms = IS_HOPPER and rule is KDA
    replaced = {"initial_state", "g"} if has_terms and not options else {"initial_state"}
    assert {given[address] for address in saved.keys() & given.keys()} == set(given.values()) - replaced
    beyond = sum(saved[address] for address in saved.keys() - given.keys()) - sum(
        case[name].nbytes for name in replaced
    )
    assert beyond <= 8 + (case["beta"].numel() * FLA_BYTES["kda"] if has_terms else 0)


@pytest.mark.parametrize("in_gluon", [True, False], ids=["Gluon", "portable"])
@pytest.mark.parametrize(("name", "fuses_gate"), [("kda", False), ("kda", True), ("gdn", False)])
def test_no_shape_keeps_more_than_fla(name, fuses_gate, in_gluon, monkeypatch):
    monkeypatch.setattr(kept, "has_gluon", lambda: in_gluon)
    family, alone, segmented = FAMILIES[name], gattn.ops.cp.exchange.ALONE, 0
    for length in (512, 2048, 4096, 8192, 65536):
        for batch, heads, documents in [(1, 1, 0), (1, 8, 0), (1, 32, 0), (1, 32, 4), (2, 16, 0), (8, 32, 0)]:
            q = torch.empty(batch, length, heads, 128, dtype=torch.bfloat16, device="meta")
            g = q.new_empty(q.shape if name == "kda" else q.shape[:3], dtype=q.dtype if fuses_gate else torch.float32)
            cu_seqlens = q.new_empty(documents + 1, dtype=torch.int32) if documents else None
            options = (cu_seqlens, 1.0, -5.0 if fuses_gate else None, None, True, False, False)
            inputs = gattn.ops.common.inputs.DeltaInputs(q, q, q, g, q[..., 0], None, None, None, *options)
            keeping = kept.plan_keeping(family, inputs, alone, kept.Training(True, True, True))
            tensors = kept.new_kept(keeping, inputs, None, alone)
            size = sum(x.nbytes for x in tensors) - (g.nbytes if kept.replaces_g(tensors) else 0)
            assert size <= FLA_BYTES[name] * q[..., 0].numel(), (length, batch, heads, documents)
            segmented += keeping.segments is not None
    assert segmented > 0


@pytest.mark.parametrize("relayout", [torch.clone, misaligned])
@each_rule
def test_the_initial_state_may_be_overwritten_before_the_backward(rule, relayout):
    """As a cache does with the final state."""
    case = rule.case(length=70, heads=1)
    case["q"] = relayout(case["q"])

    def overwriting(initial_state, **others):
        state = initial_state.clone()
        o, final_state = rule.chunk(**others, initial_state=state)
        state.copy_(final_state.detach())
        return o, final_state

    assert_same_bits(results(overwriting, case), results(rule.chunk, case))


@each_rule
def test_segments_give_the_same_bits_whether_kept_or_found_again(rule, short_segments, monkeypatch):
    case = rule.case(length=270, heads=1)
    monkeypatch.setattr(kept, "MOST_SEGMENT_BYTES", 0)
    found_again, count = (
        results(rule.chunk, case),
        len(saved_by(rule.chunk, converted(case, torch.Tensor.requires_grad_))),
    )
    monkeypatch.setattr(kept, "MOST_SEGMENT_BYTES", 10**6)
    gattn.ops.utils.plans.PLANS.clear()
    assert len(saved_by(rule.chunk, case)) == count + 3
    assert_same_bits(results(rule.chunk, case), found_again)


def test_changing_sizes_compile_no_graph_for_their_segments():
    """Only the first sizes, a batch of one and Dynamo's own steps to dynamic sizes get graphs. Nothing runs."""
    graphs = []
    torch.compiler.reset()

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or (lambda *inputs: inputs[-1:]), fullgraph=True)
    def forward(q, g, beta):
        return gattn.chunk_kda(q, q, q, g, beta)[0]

    for batch, length in itertools.product((1, 2, 4), (128, 700, 1500, 2500, 4000, 9000, 30000)):
        q, g = (torch.empty(batch, length, 8, 128, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
        forward(q.requires_grad_(), g, q.new_empty(q.shape[:3]))
    assert len(graphs) == 3


@each_rule
def test_a_checkpoint_of_odd_slices_may_be_recomputed_outside_the_forwards_mode(rule):
    case = with_tensors(rule.case(length=9, heads=1), misaligned, {"q", "k", "v"})

    def counted(**arguments):
        with FlopCounterMode(display=False):
            return checkpoint(rule.chunk, **arguments, use_reentrant=False)

    assert_same_bits(results(counted, case), results(rule.chunk, case))
