"""Renders figures. matplotlib takes half a second to import, so it is imported only when there is one to draw."""

from collections.abc import Sequence

from nncov.reports.charts import Chart, ChartPanel, Figure, RenderedFigure


def render_figure(figure: Figure, pdf: bool = False) -> RenderedFigure:
    """Draw a figure as SVG, and also as PDF if `pdf` is set. The same figure always gives the same bytes."""
    from nncov.reports.plots import draw_figure

    return draw_figure(figure, pdf)


def render_panels(charts: Sequence[Chart]) -> Sequence[ChartPanel]:
    """Draw charts for an HTML page."""
    if not charts:
        return []
    return render_figure(Figure("", "", "", charts)).panels
