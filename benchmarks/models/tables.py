"""The results as Markdown tables, and as the plot of the README."""

from typing import Any

from report import DOCUMENT, Results, figure, measured, save_plot, table

from .workloads import CONTENDERS, CURVE, DECODE, LONG, Case

PLOT = DOCUMENT.with_name("dsa-scaling.svg")


def markdown(results: Results) -> str:
    def pair(case: Case, measure: str) -> list[str]:
        ours, theirs = (measured(results, case.name, name, measure) for name in CONTENDERS)
        ratio = f"{theirs / ours:.2f}×" if isinstance(ours, float) and isinstance(theirs, float) else ""
        return [figure(ours), figure(theirs), ratio]

    def errors(case: Case) -> list[str]:
        return [figure(measured(results, case.name, name, "error"), ".1e") for name in CONTENDERS]

    others = ["stock", "Ratio"]
    long = [[case.name, *pair(case, "ms"), *pair(case, "gib")] for case in LONG]
    decode = [[case.name, *pair(case, "ms"), *pair(case, "gpu_ms")] for case in DECODE]
    models = {case.model: case for case in LONG}
    tables = [
        table(["Model, step, tokens", "ms: gattn", *others, "GiB: gattn", *others], long),
        table(["Model, step, context", "ms: gattn", *others, "GPU ms: gattn", *others], decode),
        table(["Error against fp32", *CONTENDERS], [[model, *errors(case)] for model, case in models.items()]),
    ]
    return "\n\n".join([results["machine"], *tables])


def draw(results: Results) -> None:
    from matplotlib import pyplot

    def curve(name: str, measure: str) -> dict[int, Any]:
        points = {case.tokens: measured(results, case.name, name, measure) for case in CURVE}
        return {length: y for length, y in points.items() if isinstance(y, float)}

    plot, panels = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for panel, (measure, label) in zip(panels, {"ms": "Time, ms", "gib": "Peak memory, GiB"}.items(), strict=True):
        for name in CONTENDERS:
            points = curve(name, measure)
            panel.loglog(list(points), list(points.values()), "o-", label=name)
            if len(points) < len(CURVE):
                last = max(points.items())
                panel.annotate("then out of memory", last, (0, 7), textcoords="offset points", ha="center")
        panel.margins(y=0.12)
        panel.set(title=label, xlabel="Tokens")
        panel.set_xticks([case.tokens for case in CURVE], [f"{case.tokens // 1024}K" for case in CURVE])
        panel.minorticks_off()
        panel.yaxis.set_major_locator(pyplot.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
    panels[0].legend(loc="lower right")
    save_plot(plot, PLOT)
