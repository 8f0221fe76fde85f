"""Each delta rule's ops, oracle and inputs, for the tests that they all go through."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from helpers import oracle
from helpers.cases import check, comba_case, gdn_case, kda_case
from helpers.support import gattn


@dataclass(frozen=True)
class DeltaRule:
    chunk: Callable
    recurrent: Callable
    summary_op: Callable
    oracle: Callable
    case: Callable  # keyword arguments for all of these but `summary_op`

    def summary(self, q, initial_state, output_final_state, **case):
        return self.summary_op(**case)

    def pooled(self, initial_state, **case):
        """The recurrent op on a copy of the states as its pool, which the sequences take in reverse."""
        state_indices = torch.arange(len(initial_state), device=initial_state.device).flip(0)
        return self.recurrent(**case, initial_state=initial_state.clone(), ssm_state_indices=state_indices)

    def check(self, case, form="chunk"):
        """Hold the chunked or the recurrent op to the oracle, with its gradients if it has any."""
        return check(getattr(self, form), self.oracle, case, backward=form == "chunk")


KDA = DeltaRule(gattn.chunk_kda, gattn.fused_recurrent_kda, gattn.kda_summary, oracle.kda, kda_case)
COMBA = DeltaRule(gattn.chunk_comba, gattn.fused_recurrent_comba, gattn.comba_summary, oracle.comba, comba_case)
GDN = DeltaRule(
    gattn.chunk_gated_delta_rule,
    gattn.fused_recurrent_gated_delta_rule,
    gattn.gated_delta_rule_summary,
    oracle.gated_delta_rule,
    gdn_case,
)
RULES = {"kda": KDA, "comba": COMBA, "gdn": GDN}


def each_of(*names):
    return pytest.mark.parametrize("rule", [RULES[name] for name in names], ids=names)


each_rule = each_of(*RULES)
each_scalar_gate_rule = each_of("comba", "gdn")
each_fused_gate_rule = each_of("kda", "gdn")
each_form = pytest.mark.parametrize("form", ["chunk", "recurrent"])
