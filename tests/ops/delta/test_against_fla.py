"""Where fla-core is installed: the same arguments mean the same, and ill-conditioned inputs fare no worse."""

import inspect

import pytest
import torch

from helpers import oracle
from helpers.cases import comba_case, converted, gdn_case, kda_case, relative_error, results
from helpers.delta_calls import GDN_FUSED, repeated_key_case, similar_keys_case
from helpers.delta_rules import COMBA, GDN, KDA
from helpers.support import gattn

pytestmark = pytest.mark.gpu


@pytest.fixture
def fla(only_flas_own_kernels):
    return pytest.importorskip("fla.ops.kda")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *(
            (f"ops.{family}", f"{form}_{family}")
            for family in ("kda", "comba", "gated_delta_rule")
            for form in ("chunk", "fused_recurrent")
        ),
        ("modules.causal_conv1d", "causal_conv1d"),
        ("modules.causal_conv1d", "causal_conv1d_update"),
        ("modules.norm.fused_norm_gate", "rms_norm_gated"),
        ("ops.cp", "build_cp_context"),
    ],
)
def test_positional_arguments(fla, module, name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    module = pytest.importorskip(f"fla.{module}")
    assert positional(getattr(gattn, name)) == positional(getattr(module, name))


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_fused_options(fla, lower_bound):
    options = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    case = kda_case(lengths=[9, 4], group=2, K=64, V=32, state_v_first=True, lower_bound=lower_bound, **options)
    ours, theirs = (results(module.fused_recurrent_kda, case, backward=False) for module in (gattn, fla))
    assert all(relative_error(ours[name], theirs[name]) < 6e-3 for name in theirs)


@pytest.mark.parametrize("noise", [0, 0.05])
def test_repeated_key(fla, noise):
    case = repeated_key_case(16384, noise)
    expected = results(oracle.kda, converted(case, torch.Tensor.double))
    ours, theirs = (
        {name: relative_error(x, expected[name]) for name, x in results(module.chunk_kda, case).items()}
        for module in (gattn, fla)
    )
    print(f"relative errors of gattn: {ours}\nof fla: {theirs}")
    for name in ours:
        if noise == 0 and name == "dq":
            # It is a ten-thousandth of dv, and both return rounding noise: fla that of one rounding, gattn of two.
            assert ours[name] < 1.1 * 2**0.5 * theirs[name]
        else:
            assert ours[name] < 1.1 * theirs[name], name  # two roundings of one accuracy scatter by about a tenth


def test_comba_means_the_same(fla):
    case, peer = comba_case(lengths=[9, 4], K=64, V=32), pytest.importorskip("fla.ops.comba")
    ours, theirs = (results(module.fused_recurrent_comba, case, backward=False) for module in (gattn, peer))
    assert all(relative_error(ours[name], theirs[name]) < 6e-3 for name in theirs)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_gdns_fused_options_mean_the_same(fla, name):
    """Both round to bf16, so the difference may have two errors."""
    peer = pytest.importorskip("fla.ops.gated_delta_rule")
    case = gdn_case(lengths=[70, 4], K=128, V=128, state_v_first=True, allow_neg_eigval=True, **GDN_FUSED)
    ours, theirs = (results(getattr(module, name), case, backward=False) for module in (gattn, peer))
    assert all(relative_error(ours[name], theirs[name]) < 2 * 6e-3 for name in theirs)


@pytest.mark.parametrize("left_out", ["g", "beta"])
def test_gdns_defaults_mean_the_same(fla, left_out):
    case, peer = gdn_case(2, 5, K=64, V=32), pytest.importorskip("fla.ops.gated_delta_rule")
    del case[left_out]
    ours, theirs = (results(module.fused_recurrent_gated_delta_rule, case, backward=False) for module in (gattn, peer))
    assert all(relative_error(ours[name], theirs[name]) < 6e-3 for name in theirs)


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize(("rule", "name"), [(COMBA, "comba"), (GDN, "gated_delta_rule")], ids=["comba", "gdn"])
def test_a_scalar_gate_with_a_repeated_key(fla, rule, name, noise):
    """Only the output: on Hopper with Triton 3.6, fla refuses the backward."""
    case, peer = repeated_key_case(16384, noise, rule.case), pytest.importorskip(f"fla.ops.{name}")
    expected = rule.oracle(**case)[0]
    ours, theirs = (relative_error(op(**case)[0], expected) for op in (rule.chunk, getattr(peer, f"chunk_{name}")))
    print(f"relative error of gattn: {ours}, of fla: {theirs}")
    assert ours < 1.1 * theirs


def test_gdns_gradients_with_a_nearly_repeated_key(fla, monkeypatch):
    """fla's refusal is switched off. A miscompile could only make its errors larger."""
    monkeypatch.setattr("fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1", True)
    case, peer = repeated_key_case(16384, 0.05, GDN.case), pytest.importorskip("fla.ops.gated_delta_rule")
    expected = results(GDN.oracle, converted(case, torch.Tensor.double))
    ours, theirs = (results(op, case) for op in (GDN.chunk, peer.chunk_gated_delta_rule))
    for name, x in expected.items():
        assert relative_error(ours[name], x) < 1.1 * relative_error(theirs[name], x), name


@pytest.mark.parametrize("beta", [0.99, 1.5, 1.93])
@pytest.mark.parametrize(("rule", "name"), [(KDA, "kda"), (GDN, "gated_delta_rule")], ids=["kda", "gdn"])
def test_similar_keys(fla, rule, name, beta):
    peer = getattr(pytest.importorskip(f"fla.ops.{name}"), f"chunk_{name}")
    for noise in (0.05, 0.1, 0.3, 1):
        case = similar_keys_case(768, noise, beta, rule.case, heads=16)
        expected = rule.oracle(**case)[0]
        ours, theirs = (relative_error(op(**case)[0], expected) for op in (rule.chunk, peer))
        print(f"noise {noise}: relative error of gattn: {ours}, of fla: {theirs}")
        assert ours < 1.1 * theirs, noise
