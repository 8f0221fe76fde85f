"""Under a release of Triton that has not been tested: what runs, and what the user is told."""

import logging

import pytest
import triton

from helpers import oracle
from helpers.cases import check, kda_case
from helpers.delta_calls import GDN_FUSED
from helpers.delta_rules import GDN
from helpers.dsa_cases import ATTENTION, LATENT, LOSS, LOSSES, MANY, check_dsa
from helpers.support import IS_HOPPER, gattn, pretend_to_be, untested_triton

hopper = gattn.ops.utils.hopper
on_hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(hopper, "INTERPRETED", False)
    return lambda arch: pretend_to_be(arch, monkeypatch)


def choices():
    gluon = hopper.gluon_for_hopper(configure=lambda: None, needs=lambda: None)
    return gluon.unsupported_reason() is None, hopper.trusts_compiler(), hopper.safe_stages(3)


@pytest.mark.parametrize("version", ["3.6.0", "3.7.1", "3.8.0", "3.9.0", "3.9.1+git0123abc"])
def test_a_tested_release_gets_every_kernel(version, card, monkeypatch, caplog):
    card(90)
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.delenv("GATTN_UNTESTED_TRITON", raising=False)
    assert choices() == (True, True, 3)
    assert caplog.messages == []


@pytest.mark.parametrize("opt_in", ["", "0"])
def test_one_warning_names_the_cost_and_the_switch(opt_in, card, caplog):
    card(90)
    with untested_triton(opt_in):
        assert choices() == choices() == (False, False, 1)
    [record] = caplog.records
    assert (record.name, record.levelname) == ("gattn", "WARNING")
    assert all(text in record.message for text in ("3.99.0", "as long", "GATTN_UNTESTED_TRITON=1", "python -m gattn"))


def test_the_switch_allows_them_in_silence(card, caplog):
    card(90)
    with untested_triton("1"):
        assert choices() == (True, True, 3)
    assert caplog.messages == []


@pytest.mark.parametrize("arch", [80, 100])
def test_other_cards_lose_nothing_and_get_no_warning(arch, card, caplog):
    card(arch)
    with untested_triton():
        assert choices() == (False, True, 3)
    assert caplog.messages == []


@on_hopper
def test_the_kernels_that_are_left_match_the_oracle(caplog):
    with untested_triton():
        check(gattn.chunk_kda, oracle.kda, kda_case(2, 500, K=128, V=128))
        check_dsa(ATTENTION, ATTENTION.case(MANY, N=1024, topk=512, H=128, sink=True, **LATENT))
        check_dsa(LOSS, LOSS.case(5, **{"N": 1024, "topk": 512} | LOSSES["deepseek_v32"]))
        assert gattn.self_check(["hc"]).ok
    assert sum("GATTN_UNTESTED_TRITON" in message for message in caplog.messages) == 1


@on_hopper
def test_gdn_matches_the_oracle_without_gluon(caplog):
    gattn.ops.utils.launch.log_once.cache_clear()
    with untested_triton(), caplog.at_level(logging.INFO, "gattn"):
        GDN.check(GDN.case(2, 300, K=128, V=128, **GDN_FUSED))
    portable = {message.split(" runs")[0] for message in caplog.messages if "runs the portable kernel" in message}
    assert portable == {"The forward", "The backward"}
