"""`fused_recurrent_kda` against the oracle, and its pool of states."""

import pytest
import torch

from helpers import oracle
from helpers.cases import DTYPES, assert_close, check, kda_case
from helpers.delta_calls import HEAD_SIZES, KDA_OPTIONS, POOL_CALLS
from helpers.delta_checks import check_pool_call
from helpers.delta_rules import KDA
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")


def check_recurrent(case):
    return check(gattn.fused_recurrent_kda, oracle.kda, case, backward=False)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_types(dtype, normalize):
    check_recurrent(kda_case(2, 1, dtype=dtype, use_qk_l2norm_in_kernel=normalize))


@pytest.mark.parametrize("values_first", [False, True])
@pytest.mark.parametrize(("K", "V"), HEAD_SIZES)
def test_head_sizes(K, V, values_first):
    check_recurrent(kda_case(1, 3, 1, K=K, V=V, state_v_first=values_first))


@pytest.mark.parametrize("options", KDA_OPTIONS.values(), ids=KDA_OPTIONS)
def test_options(options):
    options = options | {"lengths": [3, 0, 1]} if "lengths" in options else options
    check_recurrent(kda_case(**{"length": 4, "K": 32, "V": 16, **options}))


def test_in_place_without_a_pool():
    case = kda_case(2, 2)
    _, expected = oracle.kda(**case)
    _, state = gattn.fused_recurrent_kda(**case, inplace_final_state=True)
    assert state is case["initial_state"]
    assert_close(state, expected, 1e-5)


@pytest.mark.parametrize("call", POOL_CALLS.values(), ids=POOL_CALLS)
def test_pool(call):
    check_pool_call(KDA, *call)


def test_pool_of_bf16_states_with_values_first():
    check_pool_call(KDA, *POOL_CALLS["speculative"], values_first=True, dtype=torch.bfloat16)


def test_pool_with_a_dense_batch():
    case = kda_case(2, 1)
    expected_o, expected_state = oracle.kda(**case)
    pool = case["initial_state"].flip(0)
    state_indices = torch.tensor([1, 0], device=DEVICE)
    o, _ = gattn.fused_recurrent_kda(**case | {"initial_state": pool}, ssm_state_indices=state_indices)
    assert_close(o, expected_o, 6e-3)
    assert_close(pool.flip(0), expected_state, 1e-5)
