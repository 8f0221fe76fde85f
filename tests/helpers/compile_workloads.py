"""The calls whose kernels `offline_compile.py` compiles. Their results are never computed."""

import contextlib
import functools
import itertools
from unittest import mock

import torch

from helpers import decode_cases, expanded_cases
from helpers import dsa_cases as dsa
from helpers.cases import (
    KIMI_LINEAR,
    OLMO_HYBRID,
    QWEN3_5,
    QWEN3_NEXT,
    comba_case,
    conv_case,
    gdn_case,
    kda_case,
    layer_step_case,
    norm_case,
    results,
    shifted,
    with_tensors,
)
from helpers.hc_cases import MANY, OPS, WITHOUT_COMB, with_tokens
from helpers.promises import step
from helpers.support import gattn, untested_triton, without_gluon

layer_step = gattn.ops.common.layer_step.layer_step
FUSED = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


@contextlib.contextmanager
def segmenting_every_sequence():
    with (
        mock.patch.object(gattn.ops.common.segments, "BREAK_EVEN", 0),
        mock.patch.object(gattn.ops.cp.merge, "count_chains", lambda chosen, *_: len(chosen)),
    ):
        yield


def segmenting_only_the_fused_forward():
    """Then its first segments lead."""
    return mock.patch.multiple(gattn.ops.common.segments, MIN_SEGMENT_CHUNKS=10**4, MIN_FUSED_SEGMENT_CHUNKS=4)


def served(count):
    """A pool, and states to save, for that many sequences."""
    return {"ssm_state_indices": torch.arange(count), "state_positions": torch.arange(3)}


def served_prefills():
    """The portable scan in each of its launch configs, where saving a state may take more shared memory."""
    with without_gluon():
        for dtype, size in itertools.product((torch.bfloat16, torch.float32), (64, 128, 256)):
            for values_first in (False, True):
                case = gdn_case(length=3, K=size, V=size, dtype=dtype, state_v_first=values_first)
                gattn.chunk_gated_delta_rule(**case | served(1))


def fused_paths(op, case):
    """Whole, leading and ordinary segments, each in inference, in training, and saving states."""
    sequences = len(case["initial_state"])
    whole = mock.patch.object(gattn.ops.common.segments, "BREAK_EVEN", 10**4)
    for path in (whole, segmenting_only_the_fused_forward(), segmenting_every_sequence()):
        with path:
            op(**case)
            results(op, case)
            op(**case | served(sequences))


def fused_calls(op, make):
    """Keys as given take another solve. Up to K = 64 there is one consumer, and other budgets of registers."""
    fused_paths(op, make(lengths=[3, 1021], K=128, V=128))
    with segmenting_only_the_fused_forward():
        results(op, make(length=1024, K=96, V=192, use_qk_l2norm_in_kernel=False))
        results(op, make(length=1024, K=64, V=80, group=2))


def fused_leads():
    """What takes the most shared memory and registers: a lead's kernel holds a scan and a summary."""
    sizes = {"lengths": [3, 1021], "K": 128, "V": 128}
    kda, comba = kda_case(**sizes), comba_case(**sizes)
    with segmenting_only_the_fused_forward():
        gattn.chunk_kda(**kda | served(2))
        results(gattn.chunk_comba, comba)


def merges():
    """The merge of bf16 inputs' summaries, which is in tf32, with each of its column blocks."""
    sequences = gattn.ops.utils.sequences.Sequences(1, 128, None)
    for size, heads, reverse in itertools.product((64, 128), (1, 12, 24, 40), (False, True)):
        transitions, offsets, passed = torch.empty(3, 2, heads, size, size)
        segments = gattn.ops.common.segments.Segments(64, 64, 0)
        chains = gattn.ops.delta.segmented.Chains(transitions, offsets, passed, sequences, segments, False, reverse)
        chains.run(range(1), passed[:1])


def every_kernel():
    """The models' sizes, packed, with every fused option."""
    case = kda_case(lengths=[3, 1021], K=128, V=128, **FUSED)  # one whole segment
    comba = comba_case(lengths=[3, 1021], K=128, V=128, heads=case["v"].shape[2])
    with segmenting_every_sequence():
        results(gattn.chunk_kda, case)
        with without_gluon():
            results(gattn.chunk_kda, case)
            results(gattn.chunk_comba, comba)
        gattn.chunk_kda(**case | served(2))
    gdn = gdn_case(lengths=[3, 1021], K=128, V=128, group=2, **FUSED)
    with segmenting_every_sequence():
        results(gattn.chunk_gated_delta_rule, gdn)
    if gattn.ops.utils.card.current_card().mma == "wgmma":
        fused_leads()
    merges()
    gattn.fused_recurrent_gated_delta_rule(**gdn)
    layer_step(**layer_step_case(**QWEN3_5, heads=16, group=2, K=128, hidden=256))
    many = torch.zeros(100, dtype=torch.int32)
    gattn.chunk_kda(**case | {"cu_seqlens": many, "initial_state": None, "output_final_state": False})
    gattn.fused_recurrent_comba(**comba)
    slots = torch.zeros(2, 5, dtype=torch.int32)
    gattn.fused_recurrent_kda(**case, ssm_state_indices=slots, num_accepted_tokens=slots[:, 0])
    case = conv_case(lengths=[1, 1], D=1024)
    results(gattn.causal_conv1d, case)
    gattn.causal_conv1d_update(case["x"], case["initial_state"], case["residual"], case["weight"], case["bias"], "silu")
    results(gattn.rms_norm_gated, norm_case())
    layer_step(**layer_step_case(**KIMI_LINEAR, heads=32, K=128, hidden=256))
    hc_kernels(MANY, D=4096)
    hc_step(OPS["post_pre"], 10, backward=False, D=4096)
    dsa_kernels()


def hc_kernels(tokens, **sizes):
    """The fused op's backward is that of the other two."""
    for name in ("pre", "post", "post_pre"):
        hc_step(OPS[name], tokens, backward=name == "post_pre", **sizes)


def hc_step(form, tokens, backward=True, **sizes):
    """Values don't matter here, so none are drawn for the tokens."""
    step(form, with_tokens(form.case(1, **sizes), lambda x: x.new_empty(tokens, *x.shape[1:])), backward)


def dsa_step(form, Q, backward=True, **sizes):
    step(form, form.case(Q, **sizes), backward and form.trains)


def dsa_kernels():
    """DeepSeek V3.2's training and decode, with a window and a sink as in V4."""
    has_fp8 = gattn.ops.utils.card.current_card().capability >= 89
    indexer = {"H": 64, "D": 128, "topk": 2048}
    if has_fp8:
        dsa_step(dsa.QUANTIZE, 1, H=64, D=128)
        gattn.write_fp8_cache(torch.empty(2, 512), torch.empty(3, 64, 584, dtype=torch.uint8), torch.arange(2))
    decode_cases.absorbed(decode_cases.absorb_case(widths=(128, 64, 128), rank=512, fp8=has_fp8, lora=16))
    decode_cases.dsa.compress.compress_step_op(decode_cases.compress_case(rate=4, overlap=1, D=512))
    gattn.ops.experts.step.experts_step_op(decode_cases.experts_case(E=16, D=2304, inner=64, top_k=8))
    dsa_step(dsa.INDEXER_TOPK, dsa.MANY, N=4096, **indexer)
    dsa_step(dsa.INDEXER_TOPK, 1, N=65536, page=64, dtype=dsa.FP8 if has_fp8 else torch.bfloat16, **indexer)
    attention = {"N": 64, "topk": 2048} | dsa.ATTENTIONS["deepseek_v32, k_rope"]
    dsa_step(dsa.ATTENTION, dsa.MANY, window=128, sink=True, **attention | {"N": 16384})  # enough keys to be sorted
    with without_gluon():
        dsa_step(dsa.ATTENTION, dsa.MANY, window=128, sink=True, **attention)
        dsa_step(dsa.ATTENTION, 1, backward=False, page=64, **attention)
    if has_fp8:
        dsa_step(dsa.FP8_ATTENTION, 2, backward=False, H=16, D=512, paged=True)
    dsa_step(dsa.LOSS, 2, lse=True, **{"N": 64, "topk": 2048, "index_width": 128} | dsa.LOSSES["deepseek_v32"])
    with without_gluon():
        dsa_step(dsa.LOSS, 2, backward=False, lse=True, **{"N": 64, "topk": 2048} | dsa.LOSSES["deepseek_v32"])
        expanded_steps("deepseek_v32", kinds=[16])
    expanded_steps("deepseek_v32", kinds=[None])
    results(expanded_cases.rope, expanded_cases.rope_case(H=64, D=512, R=64, first=448, eps=1e-6))


def expanded_steps(model, index_width=128, kinds=(16, None), **sizes):
    """MLA's expanded form: with top-k indices, with ranges, and the warm-up's loss."""
    sizes |= {"widths": expanded_cases.WIDTHS[model]}
    for topk in kinds:
        results(expanded_cases.expanded_attention, expanded_cases.expanded_case(topk=topk, sink=True, **sizes))
    results(expanded_cases.warm_up_loss, expanded_cases.warm_up_case(index_heads=64, index_width=index_width, **sizes))


def dsa_models():
    """Hopper has launch configs for each head count and width. A paged cache deepens their pipelines."""
    for model in ("glm_moe_dsa", "hy_v4", "16 heads, k_rope", "deepseek_v4"):
        dsa_step(dsa.ATTENTION, dsa.MANY, page=64, **{"N": 64, "topk": 2048} | dsa.ATTENTIONS[model])
        with without_gluon():
            dsa_step(dsa.ATTENTION, dsa.MANY, page=64, **{"N": 64, "topk": 2048} | dsa.ATTENTIONS[model])
    dsa_step(dsa.LOSS, 2, **{"N": 64, "topk": 2048, "index_width": 128} | dsa.LOSSES["hy_v4"])
    for model in expanded_cases.WIDTHS:
        expanded_steps(model)
        with without_gluon():
            expanded_steps(model)
    if gattn.ops.utils.card.current_card().capability >= 89:
        for H in (16, 64):
            dsa_step(dsa.FP8_ATTENTION, 2, backward=False, H=H)
        dsa_step(dsa.LOGITS, dsa.MANY, H=16, D=128, dtype=dsa.FP8)


def widest_dsa():
    """fp32 has its own launch configs, so the widest 16-bit case may be the larger."""
    for dtype in (torch.float32, torch.bfloat16):
        dsa_step(dsa.LOGITS, dsa.MANY, H=128, D=256, dtype=dtype)
        dsa_step(dsa.ATTENTION, 2, H=128, D=640, window=128, page=16, dtype=dtype)
        dsa_step(dsa.LOSS, 2, index_heads=128, index_width=256, H=128, D=640, dtype=dtype)
        dsa_step(dsa.LOSS, 2, backward=False, H=128, D=640, dtype=dtype, lse=True)
        expanded_steps("glm5_next", index_width=256, dtype=dtype)


def largest_heads():
    for dtype in (torch.bfloat16, torch.float32):
        results(gattn.chunk_kda, kda_case(length=3, K=256, V=256, dtype=dtype, use_qk_l2norm_in_kernel=False))


def largest_comba_heads():
    """With the summaries and their merge, and then in a group."""
    for dtype in (torch.bfloat16, torch.float32):
        with segmenting_every_sequence():
            results(gattn.chunk_comba, comba_case(length=3, K=256, V=256, dtype=dtype, use_qk_l2norm_in_kernel=False))
        results(gattn.chunk_comba, comba_case(length=3, heads=1, group=2, K=256, V=256, dtype=dtype))


def largest_gdn_heads():
    """Every fused option, with groups and without."""
    for dtype, group in itertools.product((torch.bfloat16, torch.float32), (1, 2)):
        results(gattn.chunk_gated_delta_rule, gdn_case(length=3, group=group, K=256, V=256, dtype=dtype, **FUSED))


def gdn_models():
    """The decode steps of each design, and training at OLMo's sizes, which are no powers of two."""
    layer_step(**layer_step_case(**QWEN3_NEXT, heads=16, group=2, K=128, hidden=256))
    layer_step(**layer_step_case(**OLMO_HYBRID, heads=30, K=96, V=192, hidden=256))
    results(gattn.chunk_gated_delta_rule, gdn_case(length=3, K=96, V=192, allow_neg_eigval=True, **FUSED))


def most_streams():
    for tokens in (10, MANY):
        hc_kernels(tokens, n=8, D=4096, dtype=torch.float32)


def packed_steps(steps):
    for lengths in steps:
        results(gattn.chunk_kda, kda_case(lengths=lengths))
        results(gattn.chunk_kda, kda_case(lengths=lengths, K=128, V=16))  # Hopper's own
        results(gattn.rms_norm_gated, norm_case((sum(lengths), 3, 16)))
        gattn.fused_recurrent_kda(**kda_case(lengths=lengths))
        results(gattn.chunk_comba, comba_case(lengths=lengths))
        results(gattn.chunk_gated_delta_rule, gdn_case(lengths=lengths, group=2, **FUSED))
        results(gattn.causal_conv1d, conv_case(lengths=lengths, D=50))


def hc_steps(token_counts):
    for tokens in token_counts:
        for form in (OPS | WITHOUT_COMB).values():
            hc_step(form, tokens, D=1024)


def dsa_steps(sizes):
    for Q, N, topk in sizes:
        indexer = with_lengths(dsa.LOGITS.case(1, dtype=dsa.FP8), Q, N)
        gattn.quantize_fp8(indexer["q"].new_empty(indexer["q"].shape, dtype=torch.bfloat16))
        gattn.topk_indices(gattn.indexer_logits(**indexer), topk)
        indices = gattn.indexer_topk(**indexer, topk=topk)
        for form in (dsa.ATTENTION, dsa.LOSS):
            step(form, with_lengths(form.case(1), Q, N) | {"indices": indices}, backward=True)


def expanded_lengths(sizes):
    for B, S, N in sizes:
        expanded_steps("deepseek_v32", B=B, S=S, N=N)
        results(expanded_cases.rope, expanded_cases.rope_case(B=B, S=S))


def with_lengths(case, Q, N):
    case = with_tensors(case, lambda x: x.new_empty(Q, *x.shape[1:]), dsa.QUERY_INPUTS)
    return with_tensors(case, lambda x: x.new_empty(N, *x.shape[1:]), dsa.KEY_INPUTS)


def dsa_decoding(lengths):
    """A cache [B, T, D] that grows at each step: one row as flat keys, or several with one page a query."""
    for T, rows in itertools.product(lengths, (1, 2)):
        cache = torch.empty(rows, T, 576, dtype=torch.bfloat16)
        roomy = cache.new_empty(rows, T + 5, 128)[:, :T]
        paging = {"block_table": torch.arange(rows)[:, None]} if rows > 1 else {}
        kv, index_k = (x.squeeze(0) for x in (cache, roomy))
        ranges = {"starts": torch.zeros(rows, dtype=torch.int32), "ends": torch.full((rows,), T, dtype=torch.int32)}
        for topk in (8, 2048):
            q, weights = cache.new_empty(rows, 64, 128), cache.new_empty(rows, 64)
            indices = gattn.indexer_topk(q, index_k, weights, **ranges, topk=topk, **paging)
            for dense_range in ({}, ranges):
                gattn.sparse_attention(
                    cache.new_empty(rows, 64, 576), kv, indices, value_dim=512, **dense_range, **paging
                )


def first_decode_step():
    dsa_decoding([10])


def later_decode_steps():
    dsa_decoding([2, 11, 16, 32, 48, 64, 128, 256, 270, 600, 1024])


def first_steps():
    packed_steps([[3, 4], [16, 16], [1], [2500], [4000]])  # the last two have leading segments and ordinary ones
    hc_steps([7, 300, MANY, 8192])
    # Triton has a variant for the multiples of 16, and one for the rest.
    dsa_steps(itertools.product([1, 40, 100, 200, 1000], [4096, 4099], [2048, 2063]))
    dsa_steps(itertools.product([1], [2**18, 2**18 + 3], [2048, 2063]))
    expanded_lengths([(1, 128, 128), (2, 131, 131), (2, 144, 144)])


def later_steps():
    """Each has another length and number of documents."""
    packed_steps([[64] * 16, [129, 0, 7], [1, 1, 1], [500], [17] * 15, [2000, 3], [3100, 1], [5, 9000, 77]])
    hc_steps([1, 16, 33, 64, 65, 128, 1000, 2048, 4097, 16384, 70000])
    dsa_steps([(1, 70001, 2048), (2, 131072, 2063), (3, 17, 2047), (16, 2064, 1600), (17, 99999, 1201)])
    dsa_steps(
        [(64, 50000, 2048), (65, 5, 2048), (128, 1000, 2064), (129, 8191, 2000), (512, 512, 2048), (999, 999, 2063)]
    )
    expanded_lengths([(1, 129, 300), (3, 256, 256), (4, 200, 1024), (1, 513, 513)])


@functools.cache
def decoding_models():
    """Each with its cache, after a prompt of 10 tokens."""
    from helpers.packing import kernelized_model
    from helpers.tiny_models import tokens

    models = [kernelized_model(name, dtype=torch.bfloat16) for name in ("deepseek_v32", "glm5_next", "deepseek_v4")]
    return [(model, model(tokens(rows, 10)).cache, tokens(rows, 1)) for model in models for rows in (1, 2)]


@torch.no_grad()
def generate(steps):
    for model, cache, token in decoding_models():
        for _ in range(steps):
            model(token, cache=cache)


def rare_calls():
    """Joined documents, misaligned saved tensors, one packed head, whose offsets are all zero, and frozen keys."""
    sizes = {"K": 128, "V": 128, "lengths": [3, 5] + [0] * 70, "initial_state": None, "output_final_state": False}
    with torch.autograd.graph.saved_tensors_hooks(shifted, lambda x: x):
        results(gattn.chunk_kda, kda_case(**sizes))
        results(gattn.chunk_comba, comba_case(**sizes))
        results(gattn.chunk_gated_delta_rule, gdn_case(heads=1, group=2, **sizes))
    gattn.chunk_kda(**kda_case(heads=1, lengths=[3, 5], K=96, V=96))
    case = dsa.ATTENTION.case(dsa.MANY, N=64, topk=64, **dsa.ATTENTIONS["deepseek_v32, k_rope"])
    results(lambda q: dsa.ATTENTION(**case | {"q": q}), {"q": case["q"]})


def self_check_calls():
    cases, compare = gattn.diagnostics.cases, gattn.diagnostics.compare
    for family in cases.FAMILIES.values():
        for case in family(cases.Inputs(torch.bfloat16, has_fp8=True, interpreted=False)):
            compare.results(case.op, case, torch.clone)


def under_an_untested_release(opt_in):
    with untested_triton(opt_in):
        results(gattn.chunk_kda, kda_case(length=3, K=128, V=128))
        hc_kernels(MANY, D=4096)
        attention = {"N": 64, "topk": 2048} | dsa.ATTENTIONS["deepseek_v32, k_rope"]
        for dtype in (torch.bfloat16, torch.float16):  # the latter takes the portable backward
            dsa_step(dsa.ATTENTION, dsa.MANY, dtype=dtype, **attention)
        dsa_step(dsa.LOSS, 2, backward=False, **{"N": 64, "topk": 2048} | dsa.LOSSES["deepseek_v32"])


WORKLOADS = {
    "every kernel": every_kernel,
    "self-check": self_check_calls,
    "untested release": functools.partial(under_an_untested_release, ""),
    "untested release, allowed": functools.partial(under_an_untested_release, "1"),
    "largest heads": largest_heads,
    "largest Comba heads": largest_comba_heads,
    "largest GDN heads": largest_gdn_heads,
    "GDN's models": gdn_models,
    "most streams": most_streams,
    "DSA's models": dsa_models,
    "widest DSA": widest_dsa,
    "first steps": first_steps,
    "later steps": later_steps,
    "first decode step": first_decode_step,
    "later decode steps": later_decode_steps,
    "first tokens": functools.partial(generate, 2),
    "later tokens": functools.partial(generate, 258),
    "rare calls": rare_calls,
    "served prefills": served_prefills,
    "fused kda": functools.partial(fused_calls, gattn.chunk_kda, kda_case),
    "fused comba": functools.partial(fused_calls, gattn.chunk_comba, comba_case),
    "fused gdn": functools.partial(fused_calls, gattn.chunk_gated_delta_rule, gdn_case),
}
