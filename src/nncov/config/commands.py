"""The options class of each command, and what is derived from all of them together."""

from collections.abc import Iterable
from functools import cache

from nncov.config import coverage_options, search_options, study_options
from nncov.config.declarations import Declaration, Options, command_line_declarations, declarations
from nncov.config.specs import format_value

COMMAND_OPTIONS: dict[str, type[Options]] = {
    "check": coverage_options.CheckOptions,
    "layers": coverage_options.LayersOptions,
    "fit": coverage_options.FitOptions,
    "measure": coverage_options.MeasureOptions,
    "combine": coverage_options.CombineOptions,
    "report": coverage_options.ReportOptions,
    "diff": coverage_options.DiffOptions,
    "witness": coverage_options.WitnessOptions,
    "rank": coverage_options.RankOptions,
    "minimize": coverage_options.MinimizeOptions,
    "fuzz": search_options.FuzzOptions,
    "replay": search_options.ReplayOptions,
    "attack": search_options.AttackOptions,
    "robustness": search_options.RobustnessOptions,
    "defence": search_options.DefenceOptions,
    "train": study_options.TrainOptions,
    "study": study_options.StudyOptions,
    "audit": study_options.AuditOptions,
    "correlate": study_options.CorrelateOptions,
    "demo": coverage_options.DemoOptions,
}
PYTHON_ONLY_OPTIONS: dict[str, type[Options]] = {
    "extract": coverage_options.ExtractOptions,
    "record": coverage_options.RecordOptions,
    "diversity": coverage_options.DiversityOptions,
    "load_model": coverage_options.LoadModelOptions,
}

_REFERENCE_INTRODUCTION = """\
# Options

This page lists the options of each command, and ends with those that several commands [share](#shared-options).

- An option has one name. That name is a keyword in Python, a key in the [settings](../how-to/ci.md#settings), and,
  with hyphens for its underscores, a flag.
- `--no-NAME` turns a switch off. In Python, `None` stands for the default.
- An option that writes text takes `-` for standard output. In Python it also takes an open file.
- An option that cannot apply to a call gives the warning `unused-option`, unless it comes from the top level of the
  settings.

This page is made from the declarations in `nncov/config/`, by
`python -m nncov.config.commands > docs/reference/options.md`.
"""


@cache
def all_flags() -> dict[str, Declaration]:
    """Return every option that some command has as a flag, by name, as the first such command declares it."""
    flags: dict[str, Declaration] = {}
    for options in COMMAND_OPTIONS.values():
        for name, declaration in command_line_declarations(options).items():
            if not declaration.argument:
                flags.setdefault(name, declaration)
    return flags


def format_flag(name: str, value: object) -> str:
    """Write an option as it is typed in a shell. This is the command line's formatter for `errors.option`."""
    if name not in all_flags():
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = all_flags()[name].flag_names[0]
    if value is None or value is True:
        return flag
    if value is False:
        return "--no-" + flag.removeprefix("--")
    if isinstance(value, list | tuple):
        return f"{flag} {','.join(map(format_value, value))}"
    return f"{flag} {format_value(value)}"


def reference_page() -> str:
    """Return the text of the options page. Options that several commands share are explained once, at the end."""
    functions = COMMAND_OPTIONS | PYTHON_ONLY_OPTIONS
    users: dict[str, int] = {}
    for options in functions.values():
        for declaration in _applicable(options):
            row = _table_row(declaration)
            users[row] = users.get(row, 0) + 1
    shared_rows = [row for row, count in users.items() if count > 2]
    parts = [_REFERENCE_INTRODUCTION]
    for function, options in functions.items():
        parts.append(f"## {function}\n")
        rows = {declaration.name: _table_row(declaration) for declaration in _applicable(options)}
        own_rows = [row for row in rows.values() if row not in shared_rows]
        if function in PYTHON_ONLY_OPTIONS:
            parts.append("This function has no command.\n")
            own_rows = [
                f"| `{declaration.name}` | {declaration.describe()} |\n"
                for declaration in _applicable(options)
                if rows[declaration.name] in own_rows
            ]
            if own_rows:
                parts.append("| Name | Meaning |\n|---|---|\n" + "".join(own_rows))
        elif own_rows:
            parts.append(_table(own_rows))
        shared_names = ", ".join(f"`{name}`" for name, row in rows.items() if row in shared_rows)
        parts.append(f"It takes these [shared options](#shared-options): {shared_names}.\n")
    parts += ["## Shared options\n", _table(shared_rows)]
    return "\n".join(parts)


def _applicable(options: type[Options]) -> list[Declaration]:
    return [declaration for name, declaration in declarations(options).items() if name not in options.ignored]


def _table(rows: Iterable[str]) -> str:
    return "| Name | Command line | Meaning |\n|---|---|---|\n" + "".join(rows)


def _table_row(declaration: Declaration) -> str:
    if declaration.notation.flag_type is None:
        usage = "none"
    elif declaration.argument:
        usage = f"`{declaration.placeholder}`"
    else:
        usage = f"{', '.join(declaration.flag_names)} {declaration.placeholder or ''}"
        usage = f"`{usage.strip()}`".replace("|", " or ")
    meaning = declaration.describe(on_command_line=True)
    if declaration.command_default is not None:
        meaning += " In Python, nothing is written unless it is given."
    if not declaration.in_python:
        meaning += " It is not a Python keyword."
    return f"| `{declaration.name}` | {usage} | {meaning} |\n"


if __name__ == "__main__":
    print(reference_page(), end="")
