"""What a part of the benchmark found: printed at once, saved as JSON, and drawn."""

import dataclasses
import json
import statistics
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.measure import CORES, Run

OUR_NAMES = ("wdsprep", "train_io")


def alternate(contenders: Mapping[str, Callable[[], Run]], repeats: int) -> dict[str, list[Run]]:
    """Each contender in turn, again and again, so that a slow spell of the machine falls on all of them."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name, contender in contenders.items():
            runs[name].append(contender())
            print(f"  [{repeat + 1}/{repeats}] {name}: {runs[name][-1].seconds:.1f} s", flush=True)
    return runs


def median_of(runs: Iterable[Run], quantity: str) -> float:
    return statistics.median(getattr(run, quantity) for run in runs)


class Results:
    def __init__(self) -> None:
        self.tables: list[dict[str, Any]] = []
        self.lines: list[str] = []

    def say(self, line: str) -> None:
        print(line, flush=True)
        self.lines.append(line)

    def table(self, title: str, runs: dict[str, list[Run]], unit: str = "seconds") -> dict[str, float]:
        """Print a table, and give each contender's median. Any `unit` but seconds is something that the driver said."""
        values = {name: [run.said.get(unit, run.seconds) for run in each] for name, each in runs.items()}
        medians = {name: statistics.median(each) for name, each in values.items()}
        form = ".2f" if unit == "seconds" else ",.0f"
        self.say(f"\n{title} ({CORES} cores; median of {len(next(iter(runs.values())))})\n")
        self.say(f"| | {unit} | lowest to highest | all processes, MB | largest, MB | cores busy | |\n{'|---' * 7}|")
        for name, each in runs.items():
            cells = [
                name,
                f"{medians[name]:{form}}",
                f"{min(values[name]):{form}} to {max(values[name]):{form}}",
                f"{max(run.tree_bytes for run in each) / 1e6:,.0f}",
                f"{max(run.process_bytes for run in each) / 1e6:,.0f}",
                f"{median_of(each, 'cpu_seconds') / median_of(each, 'seconds') / CORES:.0%}",
                ", ".join(f"{value:,} {key}" for key, value in each[-1].said.items() if key != unit),
            ]
            self.say(f"| {' | '.join(cells)} |")
        self.say("")
        details = {name: [dataclasses.asdict(run) for run in each] for name, each in runs.items()}
        self.tables.append({"title": title, "unit": unit, "values": values, "runs": details})
        return medians

    def at_least(self, what: str, value: float, target: float, unit: str = "x") -> None:
        self.say(f"{'met' if value >= target else 'MISSED':6} {what}: {value:.2f}{unit} (at least {target:g}{unit})")

    def at_most(self, what: str, value: float, target: float, unit: str = "x") -> None:
        self.say(f"{'met' if value <= target else 'MISSED':6} {what}: {value:.2f}{unit} (at most {target:g}{unit})")

    def note(self, line: str) -> None:
        self.say(f"{'':6} {line}")

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(".json").write_text(json.dumps(self.tables, indent=1))
        path.with_suffix(".md").write_text("\n".join(self.lines) + "\n")


def plot(tables: list[dict[str, Any]], path: Path) -> None:
    """Draw the tables that have a peer in them."""
    from matplotlib.figure import Figure

    tables = [table for table in tables if not all(name.startswith(OUR_NAMES) for name in table["values"])]
    if not tables:
        return
    heights = [len(table["values"]) + 2.5 for table in tables]
    figure = Figure(figsize=(9, 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=[height - 2 for height in heights])[:, 0]
    for panel, table in zip(panels, tables, strict=True):
        for name, values in table["values"].items():
            median = statistics.median(values)
            colour = "#1f6feb" if name.startswith(OUR_NAMES) else "#adb5bd"
            bar = panel.barh(name, median, xerr=[[median - min(values)], [max(values) - median]], color=colour)
            panel.bar_label(bar, [f"{median:,.0f}" if median >= 100 else f"{median:.3g}"], padding=4)
        better = "shorter" if table["unit"] == "seconds" else "longer"
        panel.set_title(table["title"], loc="left", fontsize=10, fontweight="bold")
        panel.set_xlabel(f"{table['unit']} ({better} is better)", fontsize=8)
        panel.invert_yaxis()
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
