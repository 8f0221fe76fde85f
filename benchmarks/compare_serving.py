"""The ops that serve a batch: attention as the batch grows, drafted tokens, and what batch invariance costs."""

from collections.abc import Iterator
from functools import partial

from dsa import workloads as dsa
from gdn import workloads as gdn
from hc import contenders as hc_contenders
from hc import workloads as hc
from kda import workloads as kda
from package import load_gattn
from report import figure, run_command, table
from timing import Call, kernel_times, replay_time

CONTEXT, SEQUENCES = 131_072, 64
QUERIES = (64, 67, 80, 100, 133)
DRAFTS = {"1": (1, False), "2": (2, False), "4": (4, False), "4, in fp8": (4, True)}


def attention_step(queries: int) -> Call:
    case = dsa.Case("", dsa.ATTENTION, queries=queries, keys=CONTEXT)
    return partial(load_gattn().sparse_attention, **dsa.dsa_inputs(case))


def draft_step(drafts: int, fp8: bool) -> Call:
    """A sequence's drafts are its last tokens, and share its row of the block table."""
    case = dsa.Case("", dsa.INDEXER_TOPK, queries=SEQUENCES, keys=CONTEXT, paged=True, fp8=fp8)
    inputs = dsa.dsa_inputs(case)
    queries = dsa.dsa_inputs(case._replace(queries=SEQUENCES * drafts, paged=False))
    inputs |= {name: queries[name] for name in ("q", "weights", "starts")}
    inputs["ends"] = dsa.query_ends(case._replace(queries=drafts)).repeat(SEQUENCES).cuda()
    return partial(load_gattn().indexer_topk, **inputs)


def attention_table() -> str:
    times = [1000 * replay_time(attention_step(queries)) for queries in QUERIES]
    return table(["Queries", *map(str, QUERIES)], [["`sparse_attention`, µs", *map(figure, times)]])


def draft_table() -> str:
    times = [sum(kernel_times(draft_step(*kind)).values()) for kind in DRAFTS.values()]
    return table(["Drafts of each sequence", *DRAFTS], [["`indexer_topk`, ms", *map(figure, times)]])


def large_and_small_batches() -> Iterator[tuple[str, Call]]:
    gattn = load_gattn()
    for queries, label in ((64, "64 queries"), (1, "1 query")):
        yield f"`sparse_attention`, {label}", attention_step(queries)
    for op in ("pre", "post_pre"):
        for tokens, label in ((8192, "8,192 tokens"), (1, "1 token")):
            inputs = hc.hc_inputs(hc.Case(label, tokens, 4096))
            yield f"`hc_{op}`, {label}", hc_contenders.same_interface(gattn, inputs)[op]
    for family in ("kda", gdn.FAMILY):
        op = partial(getattr(gattn, f"chunk_{family}"), use_qk_l2norm_in_kernel=True)
        for batch, length, heads in ((8, 2048, 32), (1, 8192, 32), (1, 65536, 8)):
            case = kda.Case(f"B{batch} T{length} H{heads}", batch, (length,), heads, family=family)
            yield f"`chunk_{family}`, {case.name}", partial(op, **kda.delta_inputs(case))


def invariance_table() -> str:
    def microseconds(call: Call, invariant: bool) -> float:
        load_gattn().set_batch_invariant(invariant)
        return 1000 * replay_time(call, repeats=4)

    rows = []
    for name, call in large_and_small_batches():
        on, off = microseconds(call, True), microseconds(call, False)
        rows.append([name, figure(off), figure(on), f"{on / off:.2f}"])
    return table(["Batch invariance, µs", "Off", "On", "Ratio"], rows)


def tables() -> list[str]:
    return [attention_table(), draft_table(), invariance_table()]


if __name__ == "__main__":
    run_command(__doc__, "serving", tables)
