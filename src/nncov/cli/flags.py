"""Flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from nncov.errors import UsageError
from nncov.specs import parse_number

MODEL, DATA, LAYERS, RUNNING, OUTPUT = "Model", "Data", "Layers", "Running", "Output"


def flag(text: str, panel: str | None = None, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


Model = Annotated[
    str,
    flag("file.py:factory, package.module:factory, zoo:NAME, timm:NAME or torchvision:NAME.", MODEL, "SPEC"),
]
Test = Annotated[
    list[str],
    flag("The suite: .npz, .npy, IDX, an image folder or file.py:factory. Repeatable.", DATA, "DATA"),
]
Train = Annotated[list[str] | None, flag("Reference data, in the same forms as the suite. Repeatable.", DATA, "DATA")]
ProfileFile = Annotated[Path | None, flag("The fitted reference: written with --train, read without.", DATA, "FILE")]
Criteria = Annotated[
    list[str] | None,
    flag("A criterion, such as kmnc:k=10. Repeatable.", None, "NAME[:k=v,...]", "--criterion", "-c"),
]
Plugins = Annotated[
    list[str] | None,
    flag("A .py file or module that registers criteria. It is run.", None, "FILE", "--plugin"),
]
RunFile = Annotated[Path | None, flag("Write the run file.", OUTPUT, "FILE")]
JsonFile = Annotated[str | None, flag("Write the result as JSON; - is standard output.", OUTPUT, "FILE", "--json")]
Quiet = Annotated[bool, flag("No summary and no progress bar.", OUTPUT, None, "--quiet", "-q")]


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(parse_number(part) for part in text.strip("()[] ").split(","))


def _size(text: str) -> tuple[int, int]:
    sides = [int(part) for part in re.split("[x,]", text.lower(), maxsplit=1)]
    return sides[0], sides[-1]


# The keyword arguments of the library's `Options`, by the same names.
_OPTIONS: dict[str, Any] = {
    "weights": Annotated[Path | None, flag("safetensors, or a state dict (read without running code).", MODEL, "FILE")],
    "mean": Annotated[str | None, flag("Subtracted from each channel, after scaling to [0, 1].", MODEL, "A,B,C")],
    "std": Annotated[str | None, flag("Each channel is divided by it.", MODEL, "A,B,C")],
    "image_size": Annotated[str | None, flag("Resize and centre-crop 8-bit images to this.", MODEL, "N|HxW")],
    "bounds": Annotated[str | None, flag("The valid input range, if it is not 0 to 1.", MODEL, "LO,HI")],
    "task": Annotated[str | None, flag("auto, classification, or other for a model without classes.", MODEL, "TASK")],
    "labels": Annotated[
        list[Path] | None, flag("Labels kept apart from the suite; one for each --test.", DATA, "FILE")
    ],
    "train_labels": Annotated[list[Path] | None, flag("The same for --train.", DATA, "FILE")],
    "classes": Annotated[Path | None, flag("Class names and indices: CSV, JSON or one name a line.", DATA, "FILE")],
    "limit": Annotated[int | None, flag("Only the first N inputs of the suite.", DATA, "N")],
    "train_limit": Annotated[int | None, flag("Only the first N reference inputs.", DATA, "N")],
    "channels": Annotated[
        str | None, flag("Where arrays have their channels, if that is ambiguous.", DATA, "first|last")
    ],
    "skip_unreadable": Annotated[bool, flag("Name unreadable images and go on.", DATA, None, "--skip-unreadable")],
    "no_samples": Annotated[bool, flag("Keep no pixels and no file names.", DATA, None, "--no-samples")],
    "layers": Annotated[list[str] | None, flag("Only these layers, or any other modules. Repeatable.", LAYERS, "GLOB")],
    "activations": Annotated[bool, flag("Measure the non-linearities instead.", LAYERS, None, "--activations")],
    "reduce": Annotated[str | None, flag("Over positions: mean (default), max, last or none.", LAYERS, "HOW")],
    "trace": Annotated[str | None, flag("The layer whose output surprise and region compare.", LAYERS, "NAME")],
    "batch_size": Annotated[int | None, flag("By default, chosen from the size of the layers.", RUNNING, "N")],
    "device": Annotated[str | None, flag("cpu, cuda, cuda:N or mps. By default the best present.", RUNNING, "NAME")],
    "seed": Annotated[int | None, flag("For sampling the reference. 0 by default.", RUNNING, "N")],
}
_PARSERS = {"mean": _numbers, "std": _numbers, "bounds": _numbers, "image_size": _size}


def with_options(*without: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the shared flags. It receives those that were set as the dict `options`."""
    shared = {name: kind for name, kind in _OPTIONS.items() if name not in without}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            options = {name: given.pop(name) for name in shared}
            command(options=_parsed(options), **given)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=_default(kind))
            for name, kind in shared.items()
        ]
        wrapper.__dict__["__signature__"] = inspect.Signature([*own, *added])
        wrapper.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return wrapper

    return decorate


def _default(kind: Any) -> bool | None:
    return False if kind.__origin__ is bool else None


def _parsed(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if value is not None and value != []}
    options["samples"] = not options.pop("no_samples", False)
    for name in _PARSERS.keys() & options.keys():
        try:
            options[name] = _PARSERS[name](options[name])
        except ValueError:
            example = "224 or 120x160" if name == "image_size" else "numbers with commas between, such as 0.5,0.4"
            raise UsageError(f"Cannot read --{name.replace('_', '-')} '{options[name]}'. Write {example}.") from None
    return options
