"""The kernels that Comba and the gated delta rule share, against each one's oracle."""

from unittest import mock

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.cases import (
    DTYPES,
    assert_close,
    assert_same_bits,
    converted,
    poisoned_memory,
    results,
    with_tokens,
)
from helpers.delta_calls import COMBA_OPTIONS, GDN_FUSED, POOL_CALLS
from helpers.delta_checks import check_pool_call
from helpers.delta_rules import COMBA, GDN, RULES, each_scalar_gate_rule
from helpers.support import DEVICE, gattn, with_plans_of_its_own

BF16, FP16, FP32 = DTYPES


def keys_of(case):
    return [name for name in ("q", "k", "p") if name in case]


@pytest.mark.parametrize("normalize", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_scalar_gate_rule
def test_types(rule, dtype, normalize):
    case = rule.case(
        2, 140 if DEVICE == "cuda" else 70, 1, K=128, V=128, dtype=dtype, use_qk_l2norm_in_kernel=normalize
    )
    trained = rule.check(case)
    assert trained["state"].dtype == torch.float32
    with poisoned_memory():
        inferred = results(rule.chunk, case, backward=False)
    assert_same_bits(inferred, {name: trained[name] for name in inferred})


# K, V, type, value heads in a group, whether it normalises, and whether the gated delta rule fuses its gate and beta.
# Each padded key size (64, 128, 256) has each group in bf16 and in tf32, and each of those six has both of all else.
LAUNCH_CONFIGS = [
    (64, 48, BF16, 1, True, True),
    (64, 144, BF16, 2, False, False),
    (64, 48, BF16, 3, False, True),
    (96, 192, BF16, 1, False, True),
    (128, 64, BF16, 2, True, False),
    (96, 192, BF16, 3, True, True),
    (256, 256, BF16, 1, True, False),
    (256, 256, BF16, 2, False, True),
    (192, 32, BF16, 3, True, False),
    (20, 37, BF16, 1, False, False),
    (20, 37, BF16, 2, True, True),
    (64, 80, FP32, 3, True, False),
    (70, 21, FP32, 1, True, True),
    (128, 128, FP16, 2, True, True),
    (70, 21, FP32, 3, False, False),
    (256, 256, FP32, 1, False, True),
    (160, 64, FP16, 2, False, False),
    (256, 256, FP32, 3, True, True),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "K", "V", "dtype", "group", "normalize", "fused"),
    # test_comba.py has every head size without groups.
    [("gdn", *each) for each in LAUNCH_CONFIGS]
    + [("comba", *each[:5], False) for each in LAUNCH_CONFIGS if each[3] > 1],
    ids=str,
)
def test_each_launch_config(name, K, V, dtype, group, normalize, fused):
    """The interpreter can't show a miscompile. All have 12 value heads, so that they share the scans' compiles."""
    options = {"K": K, "V": V, "dtype": dtype, "use_qk_l2norm_in_kernel": normalize}
    if fused:
        options |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        options["A_log"] = torch.linspace(-0.5, 0.5, 12, device=DEVICE)
    RULES[name].check(RULES[name].case(1, 150, 12 // group, group, **options))


@each_scalar_gate_rule
def test_a_group_gives_what_repeated_keys_give(rule):
    """Each value head's own results keep their bits, and the keys' gradients are held to the oracle."""
    case = rule.case(lengths=[66, 3], heads=1, group=5, V=32)
    grouped = rule.check(case)
    repeated = results(rule.chunk, case | {name: case[name].repeat_interleave(5, 2) for name in keys_of(case)})
    names = ("out", "state", "dv", "dinitial_state")
    assert_same_bits({name: grouped[name] for name in names}, {name: repeated[name] for name in names})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_scalar_gate_rule
def test_strong_gates_among_weak_ones(rule, dtype):
    """In the second chunk the weak gates come after a running sum of −35,000."""
    case = rule.case(length=140, heads=1, dtype=dtype)
    for token, gate in [(3, -6), (20, -20), (21, -1000), (40, -torch.inf), (slice(64, 114), -torch.inf)]:
        case["g"][:, token] = gate
    assert not rule.check(case)["dg"][case["g"] <= -1000].any()
    tail = rule.chunk(**case)[0][:, 114:128]
    assert_close(tail, rule.oracle(**case)[0][:, 114:128], 2e-3 if dtype == torch.float32 else 6e-3)
    rule.check(with_tokens(case, lambda x: x[:, 38:43]), "recurrent")


@each_scalar_gate_rule
def test_weak_gates_keep_their_history(rule):
    length = 65536 if DEVICE == "cuda" else 256
    case = rule.case(length=length, heads=1, dtype=torch.float32)
    case["g"][:], case["beta"][:] = -1 / length, 0
    assert_close(rule.chunk(**case)[1], case["initial_state"].double() / torch.e, 2e-3)


@each_scalar_gate_rule
def test_gate_beta_and_state_in_other_types(rule):
    case = rule.case(heads=1)
    rule.check(
        case | {"g": case["g"].bfloat16(), "beta": case["beta"].float(), "initial_state": case["initial_state"].half()}
    )


@pytest.mark.parametrize("size", [1e-3, 1e3])
@each_scalar_gate_rule
def test_inputs_far_from_unit_size(rule, size):
    case = rule.case(length=70, heads=1, use_qk_l2norm_in_kernel=False)
    keys = {name: case[name] * size for name in keys_of(case)}
    rule.check(case | keys | {"beta": case["beta"] / size**2, "v": case["v"] * size})
    values = {name: case[name] * size**4 for name in ("v", "initial_state")}
    rule.check(case | keys | values | {"use_qk_l2norm_in_kernel": True})


@each_scalar_gate_rule
def test_zero_keys_and_betas(rule):
    case = rule.case(heads=1)
    case["beta"][:, ::3] = 0
    case["beta"][:, 1::3] *= 0.05
    for name, token in zip(keys_of(case), (5, 7, 8), strict=False):
        case[name][:, token] = 0
    assert not rule.check(case)["dv"][:, ::3].any()


class Allocations(TorchDispatchMode):
    """Keeps every tensor that torch returns, so that no two allocations have one address."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.is_tensor(result) and not op.is_view:
            self.storages[result.untyped_storage().data_ptr()] = result.untyped_storage()
        return result


def bytes_allocated_by_the_backward(rule, case):
    """In all, freed or not. The second backward skips its kernels, for which the interpreter allocates too."""
    case = converted(case, lambda x: x.detach().requires_grad_())
    o, _ = rule.chunk(**case)
    leaves, allocations = [x for x in case.values() if torch.is_tensor(x)], Allocations()
    torch.autograd.grad(o, leaves, o, retain_graph=True)

    def recorded(*arguments, run_backward=gattn.ops.delta.chunk.run_backward):
        with allocations:
            return run_backward(*arguments)

    with (
        with_plans_of_its_own(),  # or the second call would be recorded for replay
        mock.patch.object(gattn.ops.delta.chunk, "run_backward", recorded),
        mock.patch.object(triton.runtime.jit.KernelInterface, "__getitem__", lambda *_: mock.Mock()),
    ):
        torch.autograd.grad(o, leaves, o)
    return sum(storage.nbytes() for storage in allocations.storages.values())


@each_scalar_gate_rule
def test_the_grouped_backward_makes_no_gradient_of_the_keys_for_each_value_head(rule):
    """So it allocates less than with the keys repeated, by the size of the gradients that it need not return."""
    case = rule.case(length=128, heads=1, group=2, V=32)
    repeated = case | {name: case[name].repeat_interleave(2, 2) for name in keys_of(case)}
    saved = bytes_allocated_by_the_backward(rule, repeated) - bytes_allocated_by_the_backward(rule, case)
    assert saved == sum(case[name].nbytes for name in keys_of(case))


@pytest.mark.parametrize("call", POOL_CALLS.values(), ids=POOL_CALLS)
@each_scalar_gate_rule
def test_pool(rule, call):
    check_pool_call(rule, *call)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [{}, {"lengths": [300, 47, 677]}, COMBA_OPTIONS["no states"]], ids=str)
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (COMBA, {"heads": 32}),
        (COMBA, {"heads": 32, "use_qk_l2norm_in_kernel": False}),
        (GDN, {"heads": 16} | GDN_FUSED),
    ],
    ids=["comba", "comba, as given", "gdn"],
)
def test_a_model_sized_layer_is_right_and_repeats(rule, options, layout):
    case = rule.case(1, 1024, K=128, V=128, **options, **layout)
    first = rule.check(case)
    for _ in range(10):
        assert_same_bits(results(rule.chunk, case), first)
        assert torch.equal(rule.chunk(**case)[0], first["out"])
