"""What CPU tensors get: the PyTorch reference, or the interpreter as Triton ships it."""

import logging
import os
import subprocess
import sys

import pytest
import torch

from helpers import oracle
from helpers.cases import DTYPES, assert_close, check, comba_case, conv_case, kda_case, merge_case, on_cpu
from helpers.delta_calls import CALLS, COMBA_OPTIONS, GDN_OPTIONS, KDA_OPTIONS, POOL_CALLS, SUMMARY_LAYOUTS
from helpers.delta_checks import check_merge, check_pool_call, check_summary, check_update
from helpers.delta_rules import GDN, each_rule
from helpers.promises import check_fullgraph, check_registration
from helpers.support import ROOT, gattn

pytestmark = pytest.mark.usefixtures("no_interpreter")


@pytest.mark.parametrize("options", [*KDA_OPTIONS.values(), {"length": 0}, {"batch": 0}], ids=str)
def test_kda(options):
    case = on_cpu(kda_case(**{"length": 12, "K": 16, "V": 24, **options}))
    check(gattn.chunk_kda, oracle.kda, case)
    check(gattn.fused_recurrent_kda, oracle.kda, case, backward=False)


@pytest.mark.parametrize("options", [*COMBA_OPTIONS.values(), {"length": 0}, {"batch": 0}], ids=str)
def test_comba(options):
    case = on_cpu(comba_case(**{"batch": 1 if "lengths" in options else 2, "length": 12, "K": 16, "V": 24, **options}))
    check(gattn.chunk_comba, oracle.comba, case)
    check(gattn.fused_recurrent_comba, oracle.comba, case, backward=False)


@pytest.mark.parametrize("options", [*GDN_OPTIONS.values(), {"length": 0}, {"batch": 0}], ids=str)
def test_gdn(options):
    case = on_cpu(GDN.case(**{"length": 12, "K": 16, "V": 24, **options}))
    GDN.check(case)
    GDN.check(case, "recurrent")


@pytest.mark.parametrize("layout", SUMMARY_LAYOUTS.values(), ids=SUMMARY_LAYOUTS)
@each_rule
def test_summaries(rule, layout):
    check_summary(rule, on_cpu(rule.case(K=16, V=24, **layout)))


@pytest.mark.parametrize("reverse", [False, True])
def test_merge(reverse):
    check_merge(on_cpu(merge_case()), reverse)
    check_merge(on_cpu(merge_case(steps=0)) | {"initial_state": None}, reverse)


def test_intermediate_states():
    case = on_cpu(kda_case(lengths=[40, 0, 3], K=16, V=24, state_v_first=True))
    states = gattn.chunk_kda(**case, return_intermediate_states=True, chunk_size=32)[2]
    _, after_32 = oracle.kda(**case | {"cu_seqlens": torch.tensor([0, 32]), "initial_state": case["initial_state"][:1]})
    assert_close(states[0], torch.stack([case["initial_state"][0], after_32[0], case["initial_state"][2]]), 6e-3)


@pytest.mark.parametrize("call", POOL_CALLS.values(), ids=POOL_CALLS)
@each_rule
def test_pool(rule, call):
    for values_first in (False, True):
        check_pool_call(rule, *call, values_first=values_first, device="cpu")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"lengths": [5, 0, 1]}, {"length": 0}, {"initial_state": None}], ids=str)
def test_conv(options, dtype):
    check(gattn.causal_conv1d, oracle.conv, on_cpu(conv_case(dtype=dtype, **options)))
    check_update((3, 2, 48), 3, dtype=dtype, device="cpu")


@pytest.mark.parametrize(("function", "make", "backward"), CALLS.values(), ids=CALLS)
def test_registration_and_fullgraph(function, make, backward):
    case = on_cpu(make())
    check_registration(function, case, backward)
    check_fullgraph(function, case, backward, "aot_eager")


def test_the_logger_names_the_path_once(caplog):
    gattn.ops.utils.launch.log_once.cache_clear()
    with caplog.at_level(logging.INFO, "gattn"):
        for _ in range(2):
            gattn.chunk_kda(**on_cpu(kda_case(length=2)))
    assert caplog.messages == ["chunk_kda runs the PyTorch reference, because the Triton kernels need CUDA tensors"]


def test_an_unpatched_interpreter_refuses_bf16():
    program = """
import pytest
from helpers import interpreter
interpreter.apply = lambda: None
from helpers.cases import conv_case, kda_case
from helpers.support import gattn
conv = conv_case()
calls = [(gattn.chunk_kda, kda_case()), (gattn.fused_recurrent_kda, kda_case()), (gattn.causal_conv1d, conv)]
calls.append((gattn.causal_conv1d_update, {"x": conv["x"], "cache": conv["initial_state"], "weight": conv["weight"]}))
for op, case in calls:
    with pytest.raises(TypeError, match="bfloat16, which Triton's interpreter computes wrongly"):
        op(**case)
"""
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT / "tests", env=environment, check=True)
