"""Results as rich renderables. All text goes in as `Text`, so that a name is never read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from nncov.errors import counted, listed
from nncov.layerlist import LayerList
from nncov.reports.wording import amount, headline, notes, printable, remark
from nncov.runs.run import Run


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def grid(titles: Sequence[str], rows: Iterable[Sequence[str | Text]], numeric: Sequence[int] = ()) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for column, title in enumerate(titles):
        table.add_column(plain(title), justify="right" if column in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def run_summary(run: Run) -> RenderableType:
    rows = [(r.label, plain(amount(r.value, r.kind), "bold"), plain(remark(r), "dim")) for r in run.criteria]
    lines = [f"Note: {note}" for note in notes(run) if "Outside [" not in note]
    never, missed = (sum(len(getattr(layer, key)) for layer in run.layers) for key in ("never_active", "missed"))
    if run.origin.reference and (never or missed):
        lines.insert(0, f"Neurons never above 0: {never:,} on the reference either, {missed:,} in this suite only.")
    shard = f" (shard {run.shards[0][0]}/{run.shards[0][1]})" if len(run.shards) == 1 else ""
    return Group(
        plain(f"{run.origin.model} on {listed(run.sources, 2)}{shard}", "bold"),
        plain(headline(run)),
        "",
        grid(["criterion", "value", ""], rows, numeric=[1]),
        *([""] if lines else []),
        *map(plain, lines),
    )


def layer_summary(found: LayerList) -> RenderableType:
    reasons: dict[str, list[str]] = {}
    for layer in found.skipped:
        reasons.setdefault(layer.reason, []).append(layer.name)
    measured = [(layer.name, layer.type, f"{layer.neurons:,}") for layer in found.measured]
    skipped = grid(["why", "modules"], ((reason, ", ".join(names)) for reason, names in reasons.items()))
    return Group(
        plain(f"Measured: {counted(found.neurons, 'neuron')} in {counted(len(measured), 'layer')}", "bold"),
        grid(["layer", "type", "neurons"], measured, numeric=[2]),
        "",
        plain(f"Trace: {found.trace or 'none'}"),
        "",
        plain(f"Skipped: {len(found.skipped):,}", "bold"),
        *([skipped] if reasons else []),
    )
