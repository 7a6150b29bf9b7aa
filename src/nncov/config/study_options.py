"""The options of the commands that train models, run studies and correlate their results."""

from nncov.config.declarations import REQUIRED, declare
from nncov.config.options import (
    CRITERION_FLAGS,
    LAYER_OPTIONS,
    ClusterOptions,
    CriteriaOptions,
    DataOptions,
    DeviceOptions,
    FileLayoutOptions,
    HtmlOptions,
    JsonOptions,
    ModelArgument,
    ModelOptions,
    PreprocessingOptions,
    ReferenceOptions,
    ResumeOptions,
    SeedOptions,
)
from nncov.config.value_types import (
    Data,
    FileOrObject,
    Files,
    Folder,
    Integer,
    Locations,
    Names,
    Number,
    OutputFile,
    Spec,
    Specs,
    Switch,
    Text,
)

MIN_AUDIT_SIZE = 25
_METHOD_HELP = "The correlation coefficient: kendall, spearman or pearson."


class TrainOptions(ModelArgument, ModelOptions, ResumeOptions, JsonOptions):
    """Holds the options of `train`."""

    heading = "Training"
    ignored = LAYER_OPTIONS | {"samples"}
    train: Data = declare(REQUIRED, "The labelled data to learn from.")
    test: Data = declare(None, "The data to give the accuracy on.")
    extra: Data = declare(None, "More labelled data to learn from, such as a findings folder.")
    epochs: Integer = declare(5, "The number of passes over the data.")
    learning_rate: Number | None = declare(
        None, "The peak of the schedule. By default it is 0.005, or 0.0003 when starting from trained weights."
    )
    augment: Names | None = declare(None, "Augment the images: shift or flip.", metavar="HOW")
    adversarial: Spec = declare(
        None, "Train on this attack's examples, such as pgd:eps=8/255,steps=7.", metavar="ATTACK"
    )
    out: OutputFile | None = declare(None, "Write the weights, as safetensors.", command_default=REQUIRED)


class StudyDataOptions(PreprocessingOptions, DataOptions):
    """Describes the data for a study of the user's own models."""

    heading = "Data"
    train: Data = declare(None, "The reference data for your own models.")
    test: Data = declare(None, "The suite for your own models.")


class StudyOptions(StudyDataOptions, DeviceOptions, SeedOptions, ClusterOptions, HtmlOptions):
    """Holds the options of `study`."""

    heading = "Study"
    name: Text = declare(REQUIRED, "The study: depth, diversity, faults, fuzzing or correlation.", argument=True)
    out: Folder = declare(REQUIRED, "The study's folder. What it holds is not computed again.")
    preset: Text = declare("cpu", "The size: cpu; smoke, which needs no data; or for correlation, paper.")
    data: Folder | None = declare(None, "The folder of the public data that a preset needs.")
    plan: FileOrObject = declare(None, "Your own data, models and parameters, as TOML or in Python a dict.")
    models: Locations | None = declare(None, "Your own models, in place of the preset's.", flags=["--model"])
    model_weights: Files | None = declare(None, "The weights of each of those models, in order.", flags=["--weights"])
    extra_criteria: Specs = declare(None, "One more criterion: a name or file.py:Class.", flags=CRITERION_FLAGS)
    metrics: Specs = declare(
        None, "One more robustness metric for correlation: file.py:function.", flags=["--metric"], metavar="SPEC"
    )
    only: Names | None = declare(None, "Run only the models of this name, family or data.", metavar="GLOB")
    method: Text = declare("kendall", _METHOD_HELP)
    redraw: Switch = declare(False, "Run nothing, and make the analyses and figures from results.csv.")
    resume: Switch = declare(False, "A study always goes on where it stopped, with or without this.", in_python=False)

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if self.preset == "smoke":
            reasons["data"] = "the smoke preset makes its own data"
        if self.redraw:
            about_running = self.keywords().keys() - {"name", "out", "method", "redraw", "resume", "progress"}
            about_running -= self.keywords(HtmlOptions).keys()
            reasons |= dict.fromkeys(about_running, "redrawing runs nothing")
        return reasons


class AuditOptions(ModelArgument, ModelOptions, ReferenceOptions, CriteriaOptions, HtmlOptions):
    """Holds the options of `audit`."""

    heading = "Audit"
    ignored = frozenset({"samples"})
    test: Data = declare(REQUIRED, "The labelled data to draw suites from.")
    suites: Integer = declare(200, "The number of suites to draw.", minimum=20, maximum=10_000)
    size: Integer | None = declare(
        None, "The inputs in each suite. By default it is 500, or a quarter of the data.", minimum=MIN_AUDIT_SIZE
    )
    out: Folder | None = declare(None, "A folder for the report and the tables.")


class CorrelateOptions(FileLayoutOptions, SeedOptions, HtmlOptions):
    """Holds the options of `correlate`."""

    table: FileOrObject = declare(
        REQUIRED,
        "A CSV, TSV, Excel, JSON Lines or Parquet file, or in Python a DataFrame or a list of dicts.",
        argument=True,
        metavar="TABLE",
    )
    by: Text | None = declare(None, "Make one matrix for each value of this column.", metavar="COLUMN")
    method: Text = declare("kendall", _METHOD_HELP)
    columns: Names | None = declare(None, "Use only these columns, not all that hold numbers.", metavar="A,B,...")
    rows: Names | None = declare(None, "Set only these columns against the rest.", metavar="A,B,...")
    cluster: Text | None = declare(None, "Resample together the rows that share this column's value.", metavar="COLUMN")
    correction: Text = declare("holm", "The correction for many tests: holm, bh or none.")
    resamples: Integer = declare(
        1000, "The number of resamples for the intervals, or 0 for no intervals.", minimum=0, maximum=100_000
    )
    out: Folder | None = declare(None, "A folder for the pairs, heat maps and a report.")

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if self.resamples == 0:
            reasons["seed"] = "nothing is resampled"
        return reasons
