"""Growth curves, laid out for inline SVG so that they follow the page's colours."""

import math
from dataclasses import dataclass

from nncov.criteria.result import Result
from nncov.reports.charts import short, svg_points
from nncov.reports.text import amount

LEFT, RIGHT, TOP, BOTTOM = 40, 228, 8, 108


@dataclass(frozen=True)
class Curve:
    label: str
    line: str
    estimate: str
    """The step to twice the suite."""
    end: tuple[float, float]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    caption: str


def growth_curve(result: Result) -> Curve | None:
    growth = result.details.get("growth")
    if not growth or result.value is None:
        return None
    inputs, doubled = growth["sizes"][-1], growth["doubled"]
    top = 1.0 if result.kind == "share" else max(1.0, doubled)

    def at(size: float, value: float) -> tuple[float, float]:
        x = LEFT + (RIGHT - LEFT) * math.log(size) / math.log(2 * inputs)
        return round(x, 1), round(BOTTOM - (BOTTOM - TOP) * value / top, 1)

    points = [at(size, value) for size, value in zip(growth["sizes"], growth["values"], strict=True)]
    powers = [10**power for power in range(len(str(2 * inputs)))]
    y_values = (0, 0.5, 1) if result.kind == "share" else (0, top)
    return Curve(
        result.label,
        svg_points(points),
        svg_points([points[-1], at(2 * inputs, doubled)]),
        points[-1],
        [(at(size, 0)[0], short(size)) for size in powers],
        [(at(1, value)[1], f"{value:.0%}" if result.kind == "share" else short(value)) for value in y_values],
        f"{amount(result.value, result.kind)} now, about {amount(doubled, result.kind)} at twice the size",
    )
