"""What servers use: drafts that share a row of the block table, a last wave that is split, and writes to fp8 caches."""

import pytest
import torch

from helpers import flashmla_cache, promises
from helpers.cases import DTYPES, assert_close, assert_same_bits, converted, relative_error, results, sampler
from helpers.dsa_cases import (
    ATTENTION,
    FORMS,
    FP8,
    INDEXER_TOPK,
    LATENT,
    LOGITS,
    assert_accurate,
    check_dsa,
    integers,
    on_gpu,
)
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")

dsa = gattn.ops.dsa
each_layout = pytest.mark.parametrize(("width", "size"), [(576, 656), (512, 584)], ids=["v3.2", "v4"])


def with_drafts(case, drafts):
    """The case with a row of its table for so many queries, and the same with a row for each."""
    table = case["block_table"][::drafts]
    return case | {"block_table": table}, case | {"block_table": table.repeat_interleave(drafts, 0)}


@pytest.mark.parametrize(("sequences", "drafts"), [(3, 2), (2, 3), (1, 5), on_gpu(70, 4), on_gpu(3, 150)])
@pytest.mark.parametrize("name", ["paged logits", "paged indexer_topk", "paged attention"])
def test_a_row_of_the_table_serves_several_queries(name, sequences, drafts, deterministic):
    form = FORMS[name]
    shared, own = with_drafts(form.case(sequences * drafts), drafts)
    assert_same_bits(results(form, shared, form.trains), results(form, own, form.trains))


@pytest.mark.parametrize("drafts", [2, 3, 4, 7])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_drafts_at_a_models_heads(dtype, drafts):
    sizes = {"N": 8192, "page": 64} if DEVICE == "cuda" else {"N": 192, "page": 64}
    shared, own = with_drafts(LOGITS.case(2 * drafts, H=64, D=128, dtype=dtype, **sizes), drafts)
    expected = results(LOGITS.oracle, converted(own, torch.Tensor.double), False)
    assert_accurate(results(LOGITS, shared, False), expected, dtype)


@pytest.mark.parametrize("queries_in_a_slab", [2, 7, 13])
def test_slabs_of_drafts(queries_in_a_slab, monkeypatch):
    shared, own = with_drafts(INDEXER_TOPK.case(15, page=16), 5)
    expected = results(INDEXER_TOPK, own, False)
    monkeypatch.setattr(dsa.indexer.api, "SLAB_BYTES", queries_in_a_slab * 4 * 160)
    assert_same_bits(results(INDEXER_TOPK, shared, False), expected)


@pytest.mark.kernels_only
def test_a_last_wave_is_split(monkeypatch):
    monkeypatch.setattr(dsa.attention.fwd, "count_resident", lambda tiling: 8)
    monkeypatch.setattr(dsa.attention.fwd, "FEWEST_KEYS", 16)
    launched, merge = [], dsa.attention.fwd.count_splits
    monkeypatch.setattr(dsa.attention.fwd, "count_splits", lambda x, t: launched.append(len(x.q)) or merge(x, t))
    check_dsa(ATTENTION, ATTENTION.case(10, topk=128, sink=True, window=20, page=16))
    assert launched == [8, 2]


@pytest.mark.gpu
@pytest.mark.parametrize(("Q", "H"), [(67, 128), (99, 128), (133, 64), (140, 16), (270, 100)])
def test_queries_just_past_a_wave(Q, H):
    check_dsa(ATTENTION, ATTENTION.case(Q, H=H, N=2048, topk=1024, sink=True, **LATENT), backward=False)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 5000], ids=["indices", "and a range"])
@pytest.mark.parametrize("paged", [False, True], ids=["one row", "a page for each row"])
def test_steps_on_a_growing_cache_share_a_replay(paged, window):
    """Some indices lie past the cache's end, and one list is as long as the kernels' encoding of the first length."""
    case, plans = ATTENTION.case(2, H=16, N=1500, topk=2063, R=64, window=window, **LATENT), gattn.ops.utils.plans.PLANS
    for length in [1030, 1030, 1030, 1031, 1032, 1009, *range(1100, 1500, 25)]:
        step = case | {name: case[name][:length].clone() for name in ("kv", "k_rope")}
        if paged:
            step |= {name: torch.stack([step[name], -step[name]]) for name in ("kv", "k_rope")}
            step["block_table"] = integers([[1], [0]])
        expected = results(ATTENTION.oracle, converted(step, torch.Tensor.double), False)
        assert_accurate(ATTENTION(**step), expected, torch.bfloat16)
    assert len(plans) <= 5 and any(isinstance(x, gattn.ops.utils.replay.Replay) for x in plans.values())


def new_cache(size, blocks=3, page=4):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(0, 120, (blocks, page, size), generator=generator, dtype=torch.uint8).to(DEVICE)


def new_keys(count, width, dtype=torch.bfloat16):
    randn = sampler(0)
    return (randn(count, width) * (2 * randn(count, width // 64, 1)).exp().expand(-1, -1, 64).flatten(1)).to(dtype)


@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_written_keys_read_back_and_all_other_bytes_stay(width, size, dtype):
    keys, cache, before = new_keys(6, width, dtype), new_cache(size), flashmla_cache.unpacked(new_cache(size))
    gattn.write_fp8_cache(keys, cache, integers([7, -1, 0, 12, 11, 2**33 + 1], torch.int64))
    found, expected = flashmla_cache.unpacked(cache).flatten(0, 1), keys[[0, 2, 4]].double()
    others = [row for row in range(12) if row not in (7, 0, 11)]
    assert torch.equal(found[others], before.flatten(0, 1)[others])
    flashmla_cache.assert_rounded(found[[7, 0, 11]], expected)


@each_layout
def test_the_kernel_writes_the_references_bytes(width, size):
    keys, caches = new_keys(12, width), [new_cache(size), new_cache(size).cpu()]
    keys[0], keys[1, :64], keys[2, 3], keys[3, :64] = 0, 448, 3e38, 1e-38
    gattn.write_fp8_cache(keys[:, :-64], caches[0][:, :, None], integers(range(12)), k_rope=keys[:, -64:])
    dsa.fp8_writer.run_reference(*keys.cpu().split([width - 64, 64], 1), caches[1], torch.arange(12))
    assert torch.equal(caches[0].cpu(), caches[1])


@each_layout
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_attention_reads_what_was_written(width, size, value):
    keys, cache, q = sampler(1)(12, width).bfloat16(), new_cache(size), sampler(2)(2, 3, width).bfloat16()
    keys[11, 5] = value
    gattn.write_fp8_cache(keys, cache, integers(range(12)))
    indices = integers([[0, 3, 5, 9], [0, 3, 5, 11]])
    found, expected = (gattn.sparse_attention(q, kv, indices, value_dim=512) for kv in (cache, keys))
    assert relative_error(found[0], expected[0].double()) < 0.05 and found[1].isnan().any()


@each_layout
def test_a_write_past_32_bit_offsets(width, size):
    keys, small = new_keys(4, width), new_cache(size, blocks=1)
    large = torch.empty(2**31 // small.numel() + 2, *small.shape[1:], dtype=torch.uint8, device=DEVICE)
    large[-1] = 0
    gattn.write_fp8_cache(keys, small, integers(range(4)))
    gattn.write_fp8_cache(keys, large, integers(range(4)) + 4 * (len(large) - 1))
    assert torch.equal(large[-1:], small)


def test_a_flat_cache_padded_blocks_and_no_keys():
    keys, flat, padded = new_keys(2, 576), new_cache(656).flatten(0, 1), new_cache(656, page=5)
    for cache in (flat, padded[:, :4]):
        gattn.write_fp8_cache(keys[:0], cache, integers([]))
        gattn.write_fp8_cache(keys, cache, integers([9, 4]))
    assert torch.equal(flat[[9, 4]], padded[[2, 1], [1, 0]]) and torch.equal(padded[:, 4], new_cache(656, page=5)[:, 4])
    assert_close(flashmla_cache.unpacked(flat[None])[0, [9, 4]], keys.double(), 0.04)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"kv": lambda x: x[:, :500]}, ValueError, "a key's width D must be 576 or 512"),
        ({"kv": lambda x: x[:, :512]}, ValueError, r"cache for a key's width 512 must have shape \[blocks, page, 584"),
        ({"kv": lambda x: x.requires_grad_()}, RuntimeError, "for inference"),
        ({"cache": lambda x: x.float()}, TypeError, "cache must have dtype"),
        ({"cache": lambda x: x[:, ::2]}, ValueError, "cache must have contiguous pages"),
        ({"cache": lambda x: x[:1].expand(3, -1, -1)}, ValueError, "cache"),
        ({"positions": lambda x: x[:1]}, ValueError, "positions must have shape"),
    ],
)
def test_bad_writes_change_nothing(change, kind, message):
    case = {"kv": new_keys(2, 576), "cache": new_cache(656), "positions": integers([0, 1])}
    with pytest.raises(kind, match=message):
        gattn.write_fp8_cache(**case | {name: f(case[name]) for name, f in change.items()})
    assert torch.equal(case["cache"], new_cache(656))


def test_a_write_compiles_and_replays():
    keys, positions, caches = new_keys(2, 512), integers([5, 1]), [new_cache(584), new_cache(584)]
    gattn.write_fp8_cache(keys, caches[0], positions)
    torch.compile(gattn.write_fp8_cache, fullgraph=True, backend=promises.BACKEND)(keys, caches[1], positions)
    assert torch.equal(*caches)
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            gattn.write_fp8_cache(keys, caches[1], positions)
        gattn.write_fp8_cache(keys, caches[0], positions.add_(2))
        graph.replay()
        assert torch.equal(*caches)
