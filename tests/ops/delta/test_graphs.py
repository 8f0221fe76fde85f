"""The ops under torch.library's checks, torch.compile, autocast, CUDA graphs and other streams."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from helpers import oracle
from helpers.cases import (
    assert_all_close,
    assert_close,
    assert_same_bits,
    boundaries,
    comba_case,
    conv_case,
    converted,
    kda_case,
    results,
)
from helpers.delta_calls import CALLS, FUSED, GDN_FUSED, SMALL, small_fused_gdn_case
from helpers.delta_rules import GDN, KDA, each_form, each_fused_gate_rule
from helpers.promises import (
    BACKEND,
    check_autocast,
    check_current_stream,
    check_fullgraph,
    check_no_host_sync,
    check_registration,
    step,
)
from helpers.support import DEVICE, gattn

each_call = pytest.mark.parametrize(("function", "make", "backward"), CALLS.values(), ids=CALLS)
each_training_call = pytest.mark.parametrize(
    ("op", "make"), [(KDA.chunk, partial(kda_case, **SMALL)), (GDN.chunk, small_fused_gdn_case)], ids=["kda", "gdn"]
)


@pytest.mark.parametrize(
    ("function", "make", "backward"),
    [pytest.param(*call, id=name, marks=[pytest.mark.thorough] * ("packed" in name)) for name, call in CALLS.items()],
)
def test_opcheck(function, make, backward):
    check_registration(function, make(), backward)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each_call
def test_fullgraph(function, make, backward):
    check_fullgraph(function, make(), backward)


@pytest.mark.parametrize(
    ("op", "make"),
    [
        pytest.param(gattn.chunk_kda, partial(kda_case, **SMALL), id="chunk"),
        pytest.param(GDN.chunk, small_fused_gdn_case, id="gdn", marks=pytest.mark.thorough),
        pytest.param(gattn.causal_conv1d, partial(conv_case, W=3), id="conv", marks=pytest.mark.thorough),
    ],
)
def test_one_graph_supports_every_packed_length(op, make):
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend=BACKEND)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([70, 61, 3, 7, 6], [9, 2], [3, 0, 66]):
            case = make(lengths=lengths)
            assert_same_bits(results(compiled, case), results(op, case))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@each_form
@each_fused_gate_rule
def test_autocast_takes_fp32_keys_beside_16_bit_values(rule, form, dtype):
    op, case, backward = getattr(rule, form), rule.case(length=9, dtype=dtype, **SMALL), form == "chunk"
    case |= {"q": case["q"].float(), "k": case["k"].float()}
    with torch.autocast(DEVICE, dtype):
        found = results(op, case, backward)
    assert found["out"].dtype == dtype
    assert_all_close(found, results(rule.oracle, converted(case, torch.Tensor.double), backward), dtype)


@each_call
def test_autocast_changes_no_bits(function, make, backward):
    check_autocast(function, make(), backward)


def test_autocast_keeps_the_16_bit_type_that_came():
    case = kda_case(length=9, **SMALL)
    with torch.autocast(DEVICE, torch.float16):
        o, _ = gattn.chunk_kda(**case | {"q": case["q"] * 1e6, "v": case["v"].float()})
    assert_close(o, oracle.kda(**case)[0], 6e-3)
    assert o.dtype == torch.bfloat16


@each_training_call
def test_a_graph_traced_for_inference_has_gradients(op, make):
    case = make(length=9)
    tensors = {name: x for name, x in case.items() if torch.is_tensor(x)}
    graph = make_fx(lambda inputs: op(**case | inputs), tracing_mode="fake")(tensors)
    assert_same_bits(results(lambda **inputs: graph(inputs), tensors), results(op, case))


@each_training_call
def test_a_second_backward_finds_the_workspace_intact(op, make):
    case = converted(make(length=9), torch.Tensor.requires_grad_)
    o, _ = op(**case)
    first, second = (torch.autograd.grad(o, [case["k"], case["g"]], o, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@each_call
def test_no_host_sync(function, make, backward):
    check_no_host_sync(function, make(), backward)


@pytest.mark.gpu
@each_call
def test_the_current_stream_is_used(function, make, backward):
    check_current_stream(function, make(), backward)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "make", "backward"),
    [
        (gattn.chunk_kda, lambda lengths: kda_case(lengths=lengths, K=128, V=128, **FUSED), True),
        (gattn.chunk_comba, lambda lengths: comba_case(lengths=lengths, K=128, V=128), True),
        (GDN.chunk, lambda lengths: GDN.case(lengths=lengths, K=128, V=128, **GDN_FUSED), True),
        (KDA.pooled, lambda lengths: kda_case(lengths=lengths, **SMALL), False),
        (GDN.pooled, lambda lengths: small_fused_gdn_case(lengths=lengths), False),
        (gattn.causal_conv1d, lambda lengths: conv_case(lengths=lengths), True),
    ],
    ids=["chunk", "comba", "gdn", "pool", "gdn pool", "conv"],
)
def test_a_captured_step_replays_with_other_boundaries(function, make, backward):
    case = make([100, 100, 100, 100])
    step(function, case, backward)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(function, case, backward)
    for lengths in ([1, 0, 398, 1], [65, 65, 65, 205], [30, 7, 0, 0]):
        case["cu_seqlens"].copy_(boundaries(lengths))
        graph.replay()
        assert_same_bits(captured, step(function, case, backward))


@pytest.mark.gpu
def test_captured_decoding_moves_its_states_on():
    kda, conv = kda_case(2, 1), conv_case(length=1, residual=None)
    expected_kda, expected_conv = dict(kda), dict(conv)

    def decode(kda_state, conv_state):
        o, _ = gattn.fused_recurrent_kda(**kda | {"initial_state": kda_state}, inplace_final_state=True)
        return o, gattn.causal_conv1d_update(conv["x"], conv_state, None, conv["weight"], conv["bias"], "silu")[0]

    decode(kda["initial_state"].clone(), conv["initial_state"].clone())
    states, graph = (kda["initial_state"].clone(), conv["initial_state"].clone()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o, y = decode(*states)
    for _ in range(3):
        graph.replay()
        expected_o, expected_kda["initial_state"] = oracle.kda(**expected_kda)
        expected_y, expected_conv["initial_state"] = oracle.conv(**expected_conv)
        assert_close(o, expected_o, 6e-3)
        assert_close(y, expected_y, 6e-3)
