"""The plot of gattn, the best peer in the run and the floor for each op."""

import re
from typing import Any, NamedTuple

from dsa import workloads as dsa
from gdn import workloads as gdn
from hc import workloads as hc
from kda import workloads as kda
from report import DOCUMENT, Results, figure, measured, save_plot

PLOT = DOCUMENT.with_name("overview.svg")
TITLES = {"dsa": "DSA", "gdn": "The gated delta rule", "comba": "Comba", "kda": "KDA", "hc": "Hyper-connections"}
COLUMNS = (("dsa", "hc"), ("kda", "gdn", "comba"))
BARS = {"gattn": "tab:blue", "The best peer in this run": "tab:orange", "The floor": "silver"}
NOTE = (
    "Milliseconds on the GPU: shorter is faster, and each op has its own scale. KDA has mixed gates.\n"
    "The floor is its inputs and results at the card's copy rate or, if that is longer, "
    "its matmuls at torch.matmul's rate (doubled for fp8).\n"
    "† A faster peer has this op or a part of it: see docs/benchmarks.md."
)


class Work(NamedTuple):
    """What no implementation can avoid."""

    bytes: int  # the inputs read once, and the results written once
    flops: int = 0  # of the matmuls, where they can outlast that. One in fp8 counts half

    def least_ms(self, results: Results) -> float:
        products = self.flops / results["product_rate"] if self.flops else 0
        return max(self.bytes / results["copy_rate"], products) / 1e9


class Op(NamedTuple):
    label: str
    case: str
    measure: str
    work: Work
    faster_peer_apart: bool = False


class Times(NamedTuple):
    """In milliseconds."""

    label: str
    gattn: float
    peer: tuple[float, str] | None
    floor: float
    faster_peer_apart: bool

    @property
    def captions(self) -> list[str]:
        peer = f"{figure(self.peer[0])} {self.peer[1]}" if self.peer else "no peer in this run"
        return [figure(self.gattn), f"{peer} †" if self.faster_peer_apart else peer, figure(self.floor)]


def delta_work(case: kda.Case, part: str) -> Work:
    """The backward reads the inputs and the output's gradient, and writes the inputs' gradients."""
    size, item = kda.HEAD_SIZE, case.dtype.itemsize
    vectors, gates = 4 if case.family == "comba" else 3, size if case.family == "kda" else 1
    inputs, output = (vectors * size + 1) * item + 4 * gates, size * item
    moved = {"forward": inputs + output, "training": 3 * inputs + 2 * output, "decode": inputs + output + 8 * size**2}
    return Work(case.batch * sum(case.lengths) * case.heads * moved[part])


def dsa_work(case: dsa.Case) -> Work:
    queries, picks, item = case.queries, 4 * case.queries * case.topk, 1 if case.fp8 else 2
    logits = 4 * queries * case.keys
    indexer = item * dsa.INDEX_WIDTH * (queries * case.index_heads + case.keys) + 4 * queries * case.index_heads
    attention = 2 * case.width * (queries * case.heads + (queries * case.topk if case.paged else case.keys))
    output = 2 * queries * case.heads * case.value_dim
    if case.op == dsa.LOSS:  # the attention's logits, and the indexer's with their two gradients
        columns = case.heads * case.width + 3 * case.index_heads * dsa.INDEX_WIDTH
        return Work(2 * indexer + attention + picks, 2 * queries * case.topk * columns)
    moved = {
        dsa.LOGITS: indexer + logits,
        dsa.TOPK: logits + picks,
        dsa.INDEXER_TOPK: indexer + picks,
        dsa.ATTENTION: picks + (attention + output) * (2 if case.timed == "backward" else 1),
    }
    return Work(moved[case.op], (case.flops or 0) * item // 2)


def dsa_op(label: str, name: str) -> Op:
    (case,) = (case for case in dsa.CASES if case.name == name)
    return Op(label, name, "ms", dsa_work(case))


def chunk_op(label: str, case: kda.Case, part: str) -> Op:
    name = f"{case.name}, mixed" if case.family == "kda" else case.name
    return Op(label, name, f"{part}_ms", delta_work(case, part))


def gated_delta_op(label: str, case: gdn.Case, part: str) -> Op:
    shape = kda.Case(case.name, case.batch, (case.length,), case.value_heads, family=gdn.FAMILY)
    return chunk_op(f"chunk_{gdn.FAMILY}\n{label}", shape, part)


def decode_op(case: kda.Case) -> Op:
    return Op(f"Recurrent decode\nbatch {case.batch}", case.name, "replay_ms", delta_work(case, "decode"))


def layer_op(case: kda.LayerCase) -> Op:
    return Op(case.op, case.name, "forward_ms", Work(case.least_bytes("forward")))


def hc_op(label: str, op: str) -> Op:
    case = hc.CASES[0]
    return Op(label, f"{case.name}, {op}", "ms", Work(case.least_bytes(op)))


def daggered(op: Op) -> Op:
    """For an op on which, or on a part of which, docs/benchmarks.md has a faster peer than its row has."""
    return op._replace(faster_peer_apart=True)


OPS = {
    "dsa": [
        dsa_op("indexer_logits\nfp8, 64 heads", "Indexer fp8 H64"),
        daggered(dsa_op("topk_indices", "Top-k of fp32")),
        daggered(dsa_op("indexer_topk\nfp8, 64 heads", "indexer_topk fp8")),
        dsa_op("sparse_attention\n128 heads", "Attention H128"),
        dsa_op("sparse_attention\n16 heads", "Attention H16"),
        dsa_op("sparse_attention\nbackward, 128 heads", "Backward H128"),
        dsa_op("sparse_attention\npaged decode, batch 64", "Decode Q64 paged, attention"),
        dsa_op("indexer_kl_loss\nwith its backward", "Loss forward + backward"),
    ],
    "gdn": [
        gated_delta_op("8,192 tokens", gdn.CHUNK_CASES[0], "forward"),
        gated_delta_op("with its backward", gdn.CHUNK_CASES[0], "training"),
        gated_delta_op("8 × 2,048 tokens", gdn.CHUNK_CASES[1], "forward"),
        decode_op(gdn.DECODE_CASES[1]),
    ],
    "comba": [
        chunk_op("chunk_comba\n8,192 tokens", kda.COMBA_CASES[0], "forward"),
        chunk_op("chunk_comba\nwith its backward", kda.COMBA_CASES[0], "training"),
        decode_op(kda.COMBA_DECODE_CASES[1]),
    ],
    "kda": [
        chunk_op("chunk_kda\n8,192 tokens", kda.CHUNK_CASES[0], "forward"),
        chunk_op("chunk_kda\nwith its backward", kda.CHUNK_CASES[0], "training"),
        chunk_op("chunk_kda\n8 × 2,048 tokens", kda.CHUNK_CASES[1], "forward"),
        decode_op(kda.DECODE_CASES[1]),
        layer_op(kda.LAYER_CASES[0]),
        layer_op(kda.LAYER_CASES[2]),
    ],
    "hc": [
        *(hc_op(f"hc_{op}", op) for op in ("pre", "post", "post_pre", "head")),
        hc_op("hc_post\nbackward", "post_backward"),
        daggered(hc_op("hc_pre and hc_post\nwith their backward", "training")),
    ],
}


def read_family(family: str, results: Results) -> list[Times]:
    """The ops for which the family's results have a time of gattn's."""
    rows = []
    for op in OPS[family]:
        found = {name: measured(results, op.case, name, op.measure) for name in results["rows"].get(op.case, {})}
        times = {name: time for name, time in found.items() if isinstance(time, float)}
        if "gattn" in times:
            ours = times.pop("gattn")
            peer = min(((time, name) for name, time in times.items() if name != gdn.COMBA), default=None)
            rows.append(Times(op.label, ours, peer, op.work.least_ms(results), op.faster_peer_apart))
    return rows


def draw_family(panel: Any, title: str, rows: list[Times]) -> None:
    for y, row in enumerate(rows):
        times = row.gattn, row.peer[0] if row.peer else 0, row.floor
        lengths = [time / max(times) for time in times]
        bars = panel.barh([y - 0.27, y, y + 0.27], lengths, height=0.25, color=list(BARS.values()))
        panel.bar_label(bars, row.captions, padding=4, fontsize=8)
    panel.set_title(title, loc="left", fontweight="bold")
    panel.set(xlim=(0, 1.6), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    panel.set_yticks(range(len(rows)), [row.label for row in rows])
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: dict[str, Results]) -> None:
    from matplotlib import patches, pyplot

    found = {family: read_family(family, results[family]) for family in OPS}
    # A row of the grid for each op, and one for each title, so that all bars are equally thick.
    height = max(sum(len(found[family]) + 1 for family in column) for column in COLUMNS)
    with pyplot.rc_context({"font.size": 9}):
        plot = pyplot.figure(figsize=(11, 0.55 * height + 1.1))
        grid = plot.add_gridspec(height, 2, left=0.155, right=0.98, top=1, bottom=0.125, wspace=0.55, hspace=0)
        for x, column in enumerate(COLUMNS):
            top = 1
            for family in filter(found.get, column):
                card = re.sub(r"^One (NVIDIA )?|( \d+GB| \().*", "", results[family]["machine"])
                panel = plot.add_subplot(grid[top : top + len(found[family]), x])
                draw_family(panel, f"{TITLES[family]}, on one {card}", found[family])
                top += len(found[family]) + 1
        keys = [patches.Patch(color=color, label=label) for label, color in BARS.items()]
        plot.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 0.072), ncols=3, frameon=False)
        plot.text(0.5, 0.015, NOTE, horizontalalignment="center", linespacing=1.4)
        save_plot(plot, PLOT)
