"""The indexer's loss over whole ranges of keys, which is DSA's dense warm-up."""

import pytest
import torch

from helpers.cases import DTYPES, assert_same_bits, converted, guarded_results, results
from helpers.dsa_cases import FORMS, LOSSES, MANY, check_dsa, integers
from helpers.promises import LargestTensor
from helpers.support import gattn

pytestmark = pytest.mark.usefixtures("each_path")

RANGED = FORMS["ranged loss"]
ranges = gattn.ops.dsa.loss.ranges


def packed_case(lengths, **options):
    """Causal documents."""
    firsts = [sum(lengths[:n]) for n, length in enumerate(lengths) for _ in range(length)]
    bounds = {"starts": integers(firsts), "ends": integers(range(1, len(firsts) + 1))}
    return RANGED.case(len(firsts), N=len(firsts), **options) | bounds


@pytest.mark.parametrize("lse", [False, True], ids=["own softmax", "given lse"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_types(dtype, lse):
    check_dsa(RANGED, RANGED.case(dtype=dtype, lse=lse))


@pytest.mark.gpu
def test_a_models_sizes():
    check_dsa(RANGED, RANGED.case(MANY, **{"N": 2560, "window": 2560, "index_width": 128} | LOSSES["deepseek_v32"]))


def test_bounds_are_clamped_and_an_empty_range_has_no_loss():
    bounds = {"starts": [5, 9, 160, -(2**40), 150], "ends": [5, 2, 2**40, 2**40, 161]}
    case = RANGED.case(5)
    found = check_dsa(RANGED, case | {name: case[name].new_tensor(x, dtype=torch.int64) for name, x in bounds.items()})
    assert not any(found[name][:3].any() for name in ("loss", "dindex_q", "dweights")) and found["loss"][3:].all()


def test_slabs_change_only_the_order_of_the_keys_sums(monkeypatch):
    case = packed_case([7, 1, 11])
    whole = check_dsa(RANGED, case)
    monkeypatch.setattr(ranges, "SLAB_BYTES", 1)
    found = check_dsa(RANGED, case)
    torch.testing.assert_close(found["dindex_k"], whole["dindex_k"], rtol=2**-7, atol=1e-6)  # one rounding to bf16
    torch.testing.assert_close(found["loss"], whole["loss"])


def test_deterministic_mode_repeats_its_bits():
    case = packed_case([9, 4])
    assert_same_bits(check_dsa(RANGED, case, deterministic=True), guarded_results(RANGED, case))


def test_the_backward_keeps_only_the_inputs():
    case, saved = converted(RANGED.case(1), torch.Tensor.requires_grad_), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gattn.indexer_kl_loss(**case)
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in case.values() if torch.is_tensor(x)}


def test_no_tensor_has_an_entry_for_each_query_and_key(monkeypatch):
    """The ops' bodies are called directly, since a mode does not see into an op."""
    case = RANGED.case(16, N=160, index_heads=1, index_width=1, H=1, D=2, R=1)
    inputs = ranges.RangeLoss(**{name: case.get(name, 1.0) for name in ranges.RangeLoss._fields})
    monkeypatch.setattr(ranges, "SLAB_BYTES", 1)
    with LargestTensor() as largest:
        loss = ranges.range_loss_op.run([inputs], [inputs.q])
        ranges.range_loss_backward_op.run([loss, inputs], [inputs.q])
    assert 160 <= largest.elements < 16 * 160


@pytest.mark.parametrize(("Q", "N"), [(0, 160), (3, 0)])
def test_no_queries_or_no_keys(Q, N):
    assert not any(x.any() for x in results(RANGED, RANGED.case(Q, N=N)).values())
