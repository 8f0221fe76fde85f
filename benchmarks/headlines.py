"""The table of headline figures in README.md and card.md. Each is read from a table in docs/benchmarks.md."""

import re
from typing import NamedTuple

import report
from kda.workloads import BOUNDED_FLA
from package import ROOT

PAGES = [ROOT / "README.md", ROOT / "card.md"]


class Headline(NamedTuple):
    label: str
    section: str  # a heading of the document
    table: str  # the first cell of a table's header
    row: str
    peers: dict[str, str]  # by column, the name to show. The fastest is shown
    own_column: str = "gattn"
    measured_apart: tuple[str, str, str] | None = None  # the section, table and row of peers that are not in its own


MODEL_TABLES = {"section": "DSA models", "peers": {"stock": "stock transformers"}, "own_column": "ms: gattn"}
QWEN_TABLE = {
    "section": "The gated delta rule",
    "table": "Qwen3.5, 8 layers, ms",
    "peers": {"fla installed": "transformers with fla", "fla throughout": "transformers, fla throughout"},
}
KDA_PEERS = {name: name for name in ("fla", BOUNDED_FLA, "cuDNN", "FlashKDA")}
HC_PEERS = {name: name for name in ("torch.compile", "Liger", "FlagGems")} | {"DeepSeek": "DeepSeek's TileKernels"}
GDN_CASE = {"section": "The gated delta rule", "peers": {name: name for name in ("fla", "FlashInfer", "FlashQLA")}}
HEADLINES = [
    Headline(
        "A DeepSeek V3.2 layer: prefill of 8,192 tokens",
        table="Model, step, tokens",
        row="deepseek_v32, prefill, 8,192",
        **MODEL_TABLES,
    ),
    Headline(
        "Its decode step at 32,768 tokens, in a CUDA graph",
        table="Model, step, context",
        row="deepseek_v32, graph decode, 32,768",
        **MODEL_TABLES,
    ),
    Headline(
        "Two such layers: training on 8 × 512 tokens",
        "DSA training",
        "Training step",
        "`deepseek_v32`, 2 layers, 8 × 512",
        {"Stock, ms": "stock transformers"},
        own_column="gattn, ms",
    ),
    Headline("Qwen3.5, 8 layers: training on 8,192 tokens", row="Training on 8,192", **QWEN_TABLE),
    Headline("Its eager decode step at 1,024 tokens", row="Eager decode step at 1,024", **QWEN_TABLE),
    Headline("DSA's fp8 indexer", "DSA", "ms", "Indexer fp8 H64", {"Its time": "DeepGEMM"}),
    Headline(
        "Exact top-k †",
        "DSA",
        "ms",
        "Top-k of fp32",
        {"SGLang": "SGLang", "cuDNN": "cuDNN"},
        measured_apart=("Measured apart", "Top 2,048 of fp32, ms", "4,096 × 32,768"),
    ),
    Headline("Sparse attention, 128 heads", "DSA", "ms", "Attention H128", {"Its time": "FlashMLA"}),
    Headline("Its backward", "DSA", "ms", "Backward H128", {"Its time": "cuDNN"}),
    Headline("Gated delta rule forward, 8 × 2,048 tokens", table="Forward, ms", row="B8 T2048 H32", **GDN_CASE),
    Headline(
        "The same, with the norm of q and k",
        table="Forward with the norm of q and k, ms",
        row="B8 T2048 H32, normalised in the op",
        **GDN_CASE,
    ),
    Headline(
        "Its forward + backward, without the norm †", table="Forward + backward, ms", row="B8 T2048 H32", **GDN_CASE
    ),
    Headline("KDA forward, 8,192 tokens", "KDA", "Forward, ms", "B1 T8192 H32, mixed", KDA_PEERS),
    Headline("The same, on 8 × 2,048", "KDA", "Forward, ms", "B8 T2048 H32, mixed", KDA_PEERS),
    Headline("KDA forward + backward, 8,192 tokens", "KDA", "Forward + backward, ms", "B1 T8192 H32, mixed", KDA_PEERS),
    Headline("`hc_post_pre`, 8,192 tokens", "Hyper-connections", "ms", "T8192 D4096, post_pre", HC_PEERS),
]


def find_row(document: str, heading: str, title: str, label: str) -> dict[str, str]:
    """By column. Of columns with one name, the first holds the times."""
    _, section = re.split(rf"^#+ {re.escape(heading)}$", document, flags=re.MULTILINE)
    for table in re.findall(r"(?:^\|.*\n)+", section.partition("\n#")[0], flags=re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows:
            if (header[0], row[0]) == (title, label):
                return dict(reversed(list(zip(header, row, strict=True))))
    raise LookupError(f"{report.DOCUMENT.name} has no row {label!r} under {heading!r}")


def milliseconds(cell: str) -> float:
    """Infinite for a peer that did not run."""
    return float(cell.split()[0].replace(",", "")) if cell[:1].isdigit() else float("inf")


def markdown(document: str) -> str:
    lines = []
    for headline in HEADLINES:
        row = find_row(document, headline.section, headline.table, headline.row)
        if headline.measured_apart:
            row |= find_row(document, *headline.measured_apart)
        own = milliseconds(row[headline.own_column])
        best, name = min((milliseconds(row.get(column, "")), name) for column, name in headline.peers.items())
        ratio = f"{best / own:#.2g}".removesuffix(".")
        peer = [f"{report.figure(best)} ({name})", f"{ratio}×"] if best < float("inf") else ["not run", ""]
        lines.append([headline.label, report.figure(own), *peer])
    return report.table(["", "gattn, ms", "The fastest peer, ms", "Speed-up"], lines)


def write_pages() -> None:
    for page in PAGES:
        report.write_document("headlines", markdown(report.DOCUMENT.read_text()), page)
