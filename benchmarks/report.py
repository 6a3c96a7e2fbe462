"""Benchmark results as a Markdown table and as a chart."""

import itertools
import statistics
from pathlib import Path
from typing import Any

Results = dict[str, dict[str, dict[str, Any]]]

_COLUMNS = (
    "Workload",
    "Contender",
    "Step, ms (quartiles)",
    "Speedup",
    "Record / dispatch / device, ms",
    "Cold to step 1 / 3, s",
    "Peak MB, steady / cold",
)
HEADER = f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|"


def rows(workload: str, contenders: dict[str, dict[str, Any]]) -> str:
    def row(name: str, figures: dict[str, Any]) -> str:
        low, high = figures["step_quartiles_ms"]
        parts = (figures.get(f"{part}_ms") for part in ("record", "dispatch", "device"))
        cells = (
            workload,
            name,
            f"{figures['step_ms']:.1f} ({low:.1f} to {high:.1f})",
            f"{figures['speedup']:.2f}" if figures["agrees"] else "wrong loss",
            " / ".join(f"{part:.1f}" for part in parts if part is not None),
            f"{figures['first_step_s']:.1f} / {figures['third_step_s']:.1f}",
            f"{figures['peak_mb']:.0f} / {figures['cold_peak_mb']:.0f}",
        )
        return f"| {' | '.join(cells)} |"

    return "\n".join(row(name, figures) for name, figures in contenders.items())


def conclusion(results: Results) -> str:
    """Each of our contenders against each other one: the geometric mean, and the worst case."""
    names, lines = list(next(iter(results.values()))), []
    ours = [name for name in names if name in ("lazy", "compiled", "captured")]
    for name, other in itertools.product(ours, (name for name in names if name not in ours)):
        ratios = {key: row[name]["speedup"] / row[other]["speedup"] for key, row in results.items()}
        mean = statistics.geometric_mean(ratios.values())
        worst = min(ratios, key=lambda k: ratios[k])
        lines.append(f"{name} against {other}: {mean:.2f}, and {ratios[worst]:.2f} on {worst}")
    return "\n".join(["\nSpeed in the geometric mean, and at worst:", *lines]) if lines else ""


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure  # Only the chart needs matplotlib.

    reference, *names = next(iter(results.values()))
    figure = Figure(figsize=(13, 4), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / max(len(names), 1)
    for index, name in enumerate(names):
        places = [row + (index + 0.5) * width - 0.4 for row in range(len(results))]
        bars = axes.bar(
            places, [row[name]["speedup"] for row in results.values()], width, label=name
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results), fontsize=8, rotation=35, ha="right")
    axes.set_ylabel(f"Speed, {reference} = 1")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
