"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from nncov.config.specs import NUMERIC_OPTIONS, parse_numbers

MODEL, DATA, LAYERS, RUNNING, OUTPUT = "Model", "Data", "Layers", "Running", "Output"
FAILURES = "Failures"


def flag(text: str, panel: str | None = None, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


Model = Annotated[
    str,
    flag(
        "file.py:factory, package.module:factory, zoo:NAME, timm:NAME, torchvision:NAME, hf:NAME, .onnx or .pt2.",
        MODEL,
        "SPEC",
    ),
]
Test = Annotated[
    list[str],
    flag("The suite: .npz, .npy, IDX, an image folder, a table, .txt or file.py:factory. Repeatable.", DATA, "DATA"),
]
Train = Annotated[list[str] | None, flag("Reference data, in the same forms as the suite. Repeatable.", DATA, "DATA")]
ProfileFile = Annotated[Path | None, flag("The fitted reference: written with --train, read without.", DATA, "FILE")]
Criteria = Annotated[
    list[str] | None,
    flag("A criterion, such as kmnc:k=10. Repeatable.", None, "NAME[:k=v,...]", "--criterion", "-c"),
]
Plugins = Annotated[
    list[str] | None,
    flag("A .py file or module that registers criteria. It is run. Repeatable.", None, "FILE", "--plugin"),
]
RunFile = Annotated[Path | None, flag("Write the run file.", OUTPUT, "FILE")]
JsonFile = Annotated[str | None, flag("Write the result as JSON; - is standard output.", OUTPUT, "FILE", "--json")]
Quiet = Annotated[bool, flag("No summary and no progress bar.", OUTPUT, None, "--quiet/--no-quiet", "-q")]
Samples = Annotated[bool | None, flag("--no-samples keeps and shows no pixels, text or file names.", DATA)]
FailUnder = Annotated[
    list[str] | None, flag("Exit with 3 if a criterion, or accuracy, is below this. Repeatable.", OUTPUT, "NAME=VALUE")
]
HtmlFile = Annotated[str | None, flag("Write a self-contained HTML report.", OUTPUT, "FILE")]
MarkdownFile = Annotated[str | None, flag("Write a summary for a pull request.", OUTPUT, "FILE")]
JunitFile = Annotated[str | None, flag("Write JUnit XML, with a test for each gate.", OUTPUT, "FILE")]
FindingsFolder = Annotated[
    Path, flag("A new folder for findings and report. nncov-findings by default.", OUTPUT, "DIR")
]
Resume = Annotated[bool, flag("Go on with the interrupted work in --out.", RUNNING)]
Seed = Annotated[int | None, flag("For everything random. 0 by default.", RUNNING, "N")]
Workers = Annotated[int | None, flag("Work in this many processes, on a Dask cluster started here.", RUNNING, "N")]
Scheduler = Annotated[str | None, flag("Work on the Dask cluster at this address.", RUNNING, "ADDRESS")]
Method = Annotated[str, flag("Of correlation: kendall (default), spearman or pearson.", None, "NAME")]
Oracles = Annotated[
    list[str] | None,
    flag("label, finite, or file.py:function, which is run. Repeatable.", FAILURES, "NAME", "--oracle"),
]
Against = Annotated[str | None, flag("A second model: an input fails where the two disagree.", FAILURES, "SPEC")]
AgainstWeights = Annotated[Path | None, flag("Its weights.", FAILURES, "FILE")]
Attacks = Annotated[
    list[str] | None,
    flag("fgsm, bim, pgd, jsma, cw or file.py:function. Repeatable.", None, "NAME[:k=v,...]", "--attack", "-a"),
]
Budgets = Annotated[str | None, flag("Budgets for the attacks that name none, such as 2/255,8/255.", None, "A,B,...")]
Round = Annotated[bool, flag("--no-round leaves examples of 8-bit data as floats.")]

OF_REFERENCE = ("train_labels", "train_limit")
OF_DATA = (*OF_REFERENCE, "labels", "classes", "limit", "skip_unreadable", "samples", "label", "text", "columns")
OF_LAYERS = ("layers", "activations", "reduce", "trace")


# The keyword arguments of the library's `Options`, by the same names.
_OPTIONS: dict[str, Any] = {
    "weights": Annotated[Path | None, flag("safetensors, or a state dict (read without running code).", MODEL, "FILE")],
    "mean": Annotated[str | None, flag("Subtracted from each channel, after scaling to [0, 1].", MODEL, "A,B,C")],
    "std": Annotated[str | None, flag("Each channel is divided by it.", MODEL, "A,B,C")],
    "image_size": Annotated[str | None, flag("Resize and centre-crop 8-bit images to this.", MODEL, "N|HxW")],
    "bounds": Annotated[str | None, flag("The valid input range, if it is not 0 to 1.", MODEL, "LO,HI")],
    "task": Annotated[str | None, flag("auto, classification, or other for a model without classes.", MODEL, "TASK")],
    "encode": Annotated[
        str | None,
        flag("From texts or a DataFrame to the model's inputs: file.py:function, or hf:NAME.", MODEL, "SPEC"),
    ],
    "label": Annotated[str | None, flag("The column of labels, or none.", DATA, "COLUMN")],
    "text": Annotated[list[str] | None, flag("The column of text; two for pairs.", DATA, "COLUMN")],
    "columns": Annotated[
        list[str] | None, flag("The input columns, in order. All others by default.", DATA, "A,B,...")
    ],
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
    "skip_unreadable": Annotated[
        bool | None, flag("Name unreadable images and rows with empty cells, and go on.", DATA)
    ],
    "samples": Samples,
    "layers": Annotated[list[str] | None, flag("Only these layers, or any other modules. Repeatable.", LAYERS, "GLOB")],
    "activations": Annotated[bool | None, flag("Measure the non-linearities instead.", LAYERS)],
    "reduce": Annotated[str | None, flag("Over positions: mean (default), max, last or none.", LAYERS, "HOW")],
    "trace": Annotated[str | None, flag("The layer whose output surprise and region compare.", LAYERS, "NAME")],
    "batch_size": Annotated[int | None, flag("By default, chosen from the size of the layers.", RUNNING, "N")],
    "device": Annotated[str | None, flag("cpu, cuda, cuda:N or mps. By default the best present.", RUNNING, "NAME")],
    "seed": Seed,
}


def with_options(*without: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the shared flags of models and data. It receives those that were set as the dict `options`."""
    shared = {name: kind for name, kind in _OPTIONS.items() if name not in without}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            options = {name: given.pop(name) for name in shared}
            command(options=_parsed(options), **given)

        declare(wrapper, command, shared, hidden="options")
        return wrapper

    return decorate


def declare(
    wrapper: Callable[..., None], command: Callable[..., None], added: dict[str, Any], hidden: str = ""
) -> None:
    """Show typer a wrapper as having the command's own flags and the added ones."""
    own = [p for p in inspect.signature(command).parameters.values() if p.name != hidden]
    more = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=None)
        for name, kind in added.items()
    ]
    wrapper.__dict__["__signature__"] = inspect.Signature([*own, *more])
    wrapper.__annotations__ = {p.name: p.annotation for p in (*own, *more)}


def _parsed(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if value is not None and value != []}
    return {name: parse_numbers(name, value) if name in NUMERIC_OPTIONS else value for name, value in options.items()}
