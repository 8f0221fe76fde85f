"""The ops that only the layers' decode steps call: weight absorption, and DeepSeek V4's compressors."""

import pytest
import torch

from helpers.cases import DTYPES, assert_all_close, assert_close, assert_same_bits
from helpers.decode_cases import absorb_case, absorbed, compress_case, dsa, exactly_absorbed
from helpers.expanded_cases import WIDTHS

pytestmark = pytest.mark.usefixtures("each_path")


def check_absorption(case):
    found = absorbed(case)
    assert_all_close(found, exactly_absorbed(**case), case["q"].dtype)
    for _ in range(2):  # the last call is a replay
        assert_same_bits(absorbed(case), found)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("lora", [0, 5])
@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
def test_absorption(fp8, lora, dtype):
    check_absorption(absorb_case(Q=17, H=3, rank=150, fp8=fp8, block=(32, 64), lora=lora, dtype=dtype))


@pytest.mark.parametrize("name", WIDTHS)
def test_absorption_at_every_models_widths(name):
    check_absorption(absorb_case(widths=WIDTHS[name], rank=512, fp8=True, lora=128 * (name == "deepseek_v32")))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rate", "overlap", "D"), [(4, 1, 512), (4, 1, 128), (128, 0, 512), (3, 1, 20), (6, 0, 20)])
def test_a_compressors_step(rate, overlap, D, dtype):
    """transformers' own step in fp64 is the oracle."""
    stock = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    x = compress_case(rate, overlap, D, dtype)
    exact = stock.compress_kv(*(y.double() for y in x[:3]), x.counts.view(-1, 2).long(), x.tail.double(), overlap)
    for _ in range(3):
        keys, positions, tail = dsa.compress.compress_step_op(x)
        assert_close(keys, exact[0], 2e-3 if dtype == torch.float32 else 6e-3)
        assert torch.equal(positions.long(), exact[1]) and torch.equal(tail.double(), exact[2])
