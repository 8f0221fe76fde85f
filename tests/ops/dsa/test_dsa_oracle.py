"""The oracle of the DSA ops against PyTorch's own attention and KL divergence, and against fixed top-k indices."""

import torch
import torch.nn.functional as F

from helpers import oracle
from helpers.cases import assert_close, converted
from helpers.dsa_cases import ATTENTION, LOSS, integers
from helpers.support import DEVICE


def test_attention_is_pytorchs_over_the_gathered_keys():
    case = converted(ATTENTION.case(R=16, value_dim=40, sink=True, window=9, page=16), torch.Tensor.double)
    out, _ = oracle.sparse_attention(**case)
    for i, table in enumerate(case["block_table"]):
        keys = torch.cat([case["kv"], case["k_rope"]], 2)[table].flatten(0, 1)
        named = [j for j in [*case["indices"][i].tolist(), *range(case["starts"][i], case["ends"][i])] if j >= 0]
        keys = F.pad(keys[named], (0, 0, 0, 1))  # the sink is a key of zeros with a bias
        bias = F.pad(case["sink"][:, None], (len(named), 0))
        assert_close(out[i], F.scaled_dot_product_attention(case["q"][i], keys, keys[:, :40], bias), 1e-12)


def test_the_loss_is_pytorchs_divergence():
    case = converted(LOSS.case(group=2), torch.Tensor.double)
    for i, loss in enumerate(oracle.indexer_kl_loss(**case)):
        selected = case["indices"][i] >= 0
        logits = case["weights"][i] @ (case["index_q"][i] @ case["index_k"][case["indices"][i][selected]].T).relu()
        attention = (case["q"][i] @ case["kv"][case["kv_indices"][i][selected].flatten()].T / 48**0.5).softmax(1)
        target = attention.mean(0).view(-1, 2).sum(1)
        assert_close(loss, F.kl_div(logits.log_softmax(0), target, reduction="sum"), 1e-12)


def test_topk():
    logits = torch.tensor([[-0.0, torch.nan, 0.0, torch.inf, -torch.inf, 0.0, 5.0]] * 2, device=DEVICE)
    found = oracle.topk_indices(logits, 3, integers([0, 1]), integers([9, 5]))
    assert found.tolist() == [[0, 3, 6], [2, 3, -1]]
