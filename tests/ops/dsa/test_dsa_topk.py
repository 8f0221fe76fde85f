"""Top-k is exact: it gives the very indices that a stable sort does, on every path of the kernel."""

import random

import pytest
import torch

from helpers.cases import DTYPES, sampler
from helpers.dsa_cases import TOPK, check_topk, integers, on_gpu
from helpers.dsa_scores import SCORES, columns
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")

# Q, N and topk.
PATHS = {
    "one tile": (2, 700, 100),
    "many tiles": (2, 14001, 300),
    "topk past a tile": (1, 40009, 17000),
    "splits": (1, 40009, 50),
}


def check_scores(kind, Q, N, topk, dtype=torch.float32, seed=0, **options):
    case = TOPK.case(Q, N=N, topk=topk, seed=seed, **options)
    return check_topk(case | {"logits": SCORES[kind](case["logits"]).to(dtype)})


@pytest.mark.kernels_ci
@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("path", ["one tile", "many tiles"])
def test_every_kind_of_scores(path, kind):
    check_scores(kind, *PATHS[path])


@pytest.mark.parametrize("kind", ["normal", "few values", "specials", "mostly -inf"])
@pytest.mark.parametrize("path", ["topk past a tile", "splits"])
def test_large_topk_and_long_rows(path, kind):
    check_scores(kind, *PATHS[path], starts=integers([3]), ends=integers([PATHS[path][1] - 2]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("Q", "N", "topk"),
    [
        (300, 2063, 2063),
        (300, 32768, 2048),
        (300, 8192, 512),
        (64, 131072, 2048),
        (1, 131072, 2048),
        (2, 800001, 2063),
        (140, 20000, 4096),
        (3, 100000, 30000),
    ],
)
def test_every_kind_of_scores_at_model_sizes(Q, N, topk):
    for kind in SCORES:
        check_scores(kind, Q, N, topk)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("path", ["one tile", "many tiles", on_gpu("splits")])
def test_16_bit_scores(path, dtype):
    check_scores("specials", *PATHS[path], dtype=dtype)
    check_scores("normal", *PATHS[path], dtype=dtype)


@pytest.mark.parametrize("seed", range(12))
def test_random_sizes_ranges_and_scores(seed):
    """Each row has its own kind of scores. Sizes gather around powers of two, where the paths diverge."""
    choose = random.Random(seed)
    N = 2 ** choose.randint(8, 14) + choose.choice([-1, 1, 300])
    topk = choose.choice([1, 2, 37, 1025, 2340, 2341, N - 1, N, N + 1])
    Q = 300 if DEVICE == "cuda" else 3
    rows = [SCORES[choose.choice(list(SCORES))](row) for row in sampler(seed)(Q, 1, N)]
    starts = [choose.randint(-5, N // 2) for _ in rows]
    ends = [start + choose.choice([topk - 1, topk, topk + 1, N, choose.randint(0, N)]) for start in starts]
    check_topk({"logits": torch.cat(rows), "topk": topk, "starts": integers(starts), "ends": integers(ends)})


@pytest.mark.parametrize("left_out", [["starts"], ["ends"], ["starts", "ends"]], ids=" and ".join)
def test_each_bound_is_optional(left_out):
    check_topk(TOPK.case(N=1500) | dict.fromkeys(left_out))


@pytest.mark.parametrize("path", PATHS)
def test_larger_scores_outside_the_range_are_not_chosen(path):
    Q, N, topk = PATHS[path]
    case = TOPK.case(Q, N=N, topk=topk)
    outside = (columns(case["logits"]) < case["starts"][:, None]) | (columns(case["logits"]) >= case["ends"][:, None])
    case["logits"][outside] = torch.inf
    check_topk(case)


@pytest.mark.parametrize("shift", [10, -10], ids=["too few candidates", "too many"])
@pytest.mark.parametrize("N", [16384, 65536], ids=["one program", "splits"])
def test_a_sample_that_misleads(N, shift):
    logits = sampler(0)(1, N)
    check_topk({"logits": logits + shift * (columns(logits) % (N // 512) < 8), "topk": 2048})


def test_top_scores_that_all_lie_in_one_split():
    logits = sampler(0)(2, 65536)
    logits[0, -2500:] += 10
    logits[1, 4000:6100] += 10
    check_topk({"logits": logits, "topk": 2048})


def test_any_order_gives_the_same_set():
    case = TOPK.case()
    assert torch.equal(gattn.topk_indices(**case, sorted=False).sort().values, check_topk(case).sort().values)
    with pytest.raises(TypeError, match="sorted must be True or False, got int"):
        gattn.topk_indices(**case, sorted=0)


def test_ties_among_thousands_of_zeros_go_to_the_lowest_indices():
    logits = torch.zeros(1, 8320, device=DEVICE)
    positive = [8319 - 83 * i for i in range(100)]
    logits[0, positive] = sampler(0)(100).abs()
    zeros = sorted(set(range(8320)) - set(positive))
    assert check_topk({"logits": logits, "topk": 2048}).tolist() == [sorted(positive + zeros[:1948])]


def test_logits_that_track_a_gradient_give_plain_indices():
    case = TOPK.case()
    case["logits"].requires_grad_()
    assert not check_topk(case).requires_grad


@pytest.mark.parametrize("rows", [1, 100_000])
@pytest.mark.parametrize("topk", [1, 2048, 4096, 8192])
def test_a_programs_registers_fit_a_multiprocessor(rows, topk):
    config = gattn.ops.dsa.topk.kernels.choose_config(rows, 1 << 20, topk)
    assert 32 * config.warps * (config.registers or 0) <= 65536
