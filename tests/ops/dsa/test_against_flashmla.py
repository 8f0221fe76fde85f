"""Where FlashMLA is installed: the calls that docs/migrating.md pairs mean the same, as do the fp8 caches' bytes."""

import pytest
import torch

from helpers.cases import relative_error
from helpers.dsa_cases import ATTENTION, FEW, FP8_ATTENTION
from helpers.support import gattn

pytestmark = pytest.mark.gpu
both_widths = pytest.mark.parametrize("D", [576, 512], ids=["V3.2", "V4"])
SIZES = {"N": 2560, "topk": 2048, "H": 128, "sink": True}


@pytest.fixture
def flash_mla():
    return pytest.importorskip("flash_mla")


def assert_agreement(case, out, lse):
    """FlashMLA's lse leaves the sink out."""
    our_out, our_lse = gattn.sparse_attention(**case)
    assert relative_error(our_out, out) < 1e-2
    torch.testing.assert_close(our_lse, torch.logaddexp(lse, case["sink"]), rtol=0, atol=1e-2)


@both_widths
def test_prefill(flash_mla, D):
    case = ATTENTION.case(FEW, D=D, value_dim=512, **SIZES)
    arguments = (case["q"], case["kv"][:, None], case["indices"][:, None], D**-0.5, 512, case["sink"])
    out, _, lse = flash_mla.flash_mla_sparse_fwd(*arguments)
    assert_agreement(case, out, lse)


@both_widths
def test_decode_on_the_fp8_cache(flash_mla, D):
    case = FP8_ATTENTION.case(FEW, D=D, **SIZES)
    arguments = (case["q"][:, None], case["kv"][:, :, None], None, None, 512, *flash_mla.get_mla_metadata())
    options = {"is_fp8_kvcache": True, "indices": case["indices"][:, None], "attn_sink": case["sink"]}
    out, lse = flash_mla.flash_mla_with_kvcache(*arguments, **options)
    assert_agreement(case, out[:, 0], lse[..., 0])
