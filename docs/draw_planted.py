"""Draws the figure of check-benchmarks.md from that page's tables. Run it whenever they change."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parent
MARKS = {"Least confident": ("x", "#777777"), "Trace alone": ("s", "#e08a1e"), "`check`": ("o", "#1f63b8")}


def read_table(page: str, heading: str) -> list[dict[str, str]]:
    """Return the rows of the table under a heading, without its means."""
    section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
    lines = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")]
    return [dict(zip(lines[0], cells, strict=True)) for cells in lines[1:] if "Mean" not in cells[0]]


def main() -> None:
    page = (DOCS / "explanation/check-benchmarks.md").read_text("utf-8")
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, heading in zip(panels, ("Planted slices", "Planted gaps"), strict=True):
        rows = read_table(page, heading)
        conditions = [f"{row['Condition']} ({row['Set']})" for row in rows]
        for column, (marker, colour) in MARKS.items():
            scores = [float(row[column]) for row in rows]
            panel.scatter(scores, conditions, marker=marker, color=colour, label=column.strip("`"), zorder=2)
        panel.set(title=heading, xlabel="F1 (higher is better)", xlim=(-0.04, 1.04))
        panel.grid(axis="y", color="#e5e5e5")
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, reverse=True)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "planted"}):
        figure.savefig(DOCS / "figures/planted.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
