"""The options of the commands that measure coverage, read stored runs and choose inputs."""

from nncov.config.declarations import REQUIRED, Options, declare
from nncov.config.options import (
    MODEL_HELP,
    TEST_DATA_OPTIONS,
    TEST_HELP,
    TRAIN_DATA_OPTIONS,
    ClusterOptions,
    CriteriaOptions,
    FileLayoutOptions,
    GateOptions,
    HtmlOptions,
    JsonOptions,
    ModelArgument,
    ModelOptions,
    PluginOptions,
    PreprocessingOptions,
    ReferenceOptions,
    ResumeOptions,
    SampleOptions,
    SeedOptions,
    SuiteArgument,
    WeightsOptions,
)
from nncov.config.value_types import (
    Data,
    Document,
    File,
    FileOrObject,
    FilesOrObjects,
    Folder,
    GateLimits,
    Integer,
    ModelSpec,
    Names,
    Number,
    OutputFile,
    Switch,
    Text,
    TextOrObject,
)


class DemoOptions(SeedOptions, JsonOptions):
    """Holds the options of `demo`."""

    heading = "Output"
    out: Folder = declare("nncov-demo", "The folder to fill.")


class LoadModelOptions(ModelArgument, WeightsOptions, PreprocessingOptions):
    """Holds the options of `load_model`."""

    seed: Integer = declare(0, "The seed for the weights of a model that has none saved.")


class LayersOptions(ModelArgument, SuiteArgument, ModelOptions, JsonOptions):
    """Holds the options of `layers`."""

    ignored = TRAIN_DATA_OPTIONS | {"samples"}


class ExtractOptions(ModelArgument, ModelOptions):
    """Holds the options of `extract`."""

    ignored = TRAIN_DATA_OPTIONS | {"samples"}
    data: Data = declare(REQUIRED, "The inputs, in any form that a suite can have.")


class FitOptions(ModelArgument, ModelOptions, CriteriaOptions, JsonOptions):
    """Holds the options of `fit`."""

    heading = "Data"
    ignored = TEST_DATA_OPTIONS
    train: Data = declare(REQUIRED, "The reference data, in any form that a suite can have.")
    profile: OutputFile | None = declare(None, "Write the profile to this file.", command_default=REQUIRED)


class CoverageOptions(ModelOptions, ReferenceOptions, CriteriaOptions):
    """Holds what it takes to fit criteria and to measure inputs with them."""


class RunOutputOptions(GateOptions):
    """Adds a small run file to the outputs."""

    compact_out: OutputFile | None = declare(
        None, "Write a small run file to keep as a baseline. It can be reported and compared, but not combined."
    )


class MeasureOptions(ModelArgument, SuiteArgument, CoverageOptions, ClusterOptions, ResumeOptions, RunOutputOptions):
    """Holds the options of `measure`."""

    heading = "Data"
    shard: TextOrObject = declare(None, "Measure every N-th input, from input I (counted from 0).", metavar="I/N")
    originals: Data = declare(None, "What each input was derived from, row for row, for MC/DC with pairs=given.")
    out: OutputFile | None = declare(None, "Write the run file. A checkpoint lies beside it during the work.")


class FindingGateOptions(Options):
    """Adds gates on the findings of `check`."""

    heading = "Output"
    fail_on: Names | None = declare(
        None, "Fail a gate if any of these is found: slices, gaps, leaks or shift.", metavar="KIND,..."
    )


class CheckOptions(MeasureOptions, FindingGateOptions):
    """Holds the options of `check`."""

    heading = "Diagnosis"
    run: FileOrObject = declare(
        None, "A run that check wrote, or its file, in place of measuring again.", argument=True, metavar="RUN"
    )
    # A run can stand in for the model and the suite, so they are not required.
    model: ModelSpec = declare(None, MODEL_HELP)
    test: Data = declare(None, TEST_HELP)
    new: Data = declare(None, "New data to compare with the suite, in the same forms. It needs no labels.")
    metadata: FileOrObject = declare(None, "A table of further facts about each test input, such as its camera.")
    slice_by: Names | None = declare(
        None, "Give the error rate for each value of this column of the metadata or the suite.", metavar="COLUMN"
    )
    csv: Folder | None = declare(None, "Write each list of inputs to this folder, as a CSV file.")
    tests_out: OutputFile | None = declare(None, "Write labelled tests that fill the gaps to this .npz file.")

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if self.run is not None:
            about_measuring = {"criteria", "profile", "originals", "workers", "scheduler", "resume"}
            if self.model is None:
                about_measuring |= {*self.keywords(ModelOptions), "train", "new", "shard"}
                about_measuring -= {"samples", "seed", "progress", *self.keywords(FileLayoutOptions)}
            reasons |= dict.fromkeys(about_measuring, "the run has been measured already")
        return reasons


class RecordOptions(ModelArgument, CoverageOptions):
    """Holds the options of `record`."""

    ignored = TEST_DATA_OPTIONS | {"device"}
    diagnose: Switch = declare(False, "Also keep what check needs of each input, which takes up to 2 kB an input.")

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if self.train is None:
            reason = "recorded inputs are taken as they are, and there is no training data to apply it to"
            reasons |= dict.fromkeys(["mean", "std", "image_size"], reason)
        return reasons


class PytestOptions(CoverageOptions, GateOptions, FindingGateOptions):
    """Holds the settings of the pytest plug-in."""

    # The tests build the model and feed it themselves.
    ignored = TEST_DATA_OPTIONS | {"weights", "device", "batch_size"}
    out: OutputFile | None = declare(None, "Write the run file.")
    diagnose: Switch = declare(False, "Report the findings of check for the recorded calls.")


class CombineOptions(PluginOptions, SampleOptions, RunOutputOptions):
    """Holds the options of `combine`."""

    runs: FilesOrObjects = declare(REQUIRED, "The runs, or their files.", argument=True, metavar="RUN...")
    out: OutputFile | None = declare(None, "Write the combined run file.")


class RunArgument(Options):
    """Names a stored run."""

    run: FileOrObject = declare(REQUIRED, "A run, or its file.", argument=True, metavar="RUN")


class ReportOptions(RunArgument, SampleOptions, RunOutputOptions):
    """Holds the options of `report`."""


class DiffOptions(SampleOptions, GateOptions):
    """Holds the options of `diff`."""

    heading = "Output"
    a: FileOrObject = declare(REQUIRED, "The baseline run, or its file.", argument=True, metavar="A")
    b: FileOrObject = declare(REQUIRED, "The new run, or its file.", argument=True, metavar="B")
    max_drop: GateLimits = declare(
        None,
        "Fail a gate if a value worsens by more than this. Without a name it applies to every share and main metric.",
        metavar="[NAME=]VALUE",
    )
    max_new_failures: Integer | None = declare(None, "Fail a gate if more inputs than this newly fail.")
    min_agreement: Number | None = declare(
        None, "Fail a gate if two models predict alike on a smaller share of the inputs.", metavar="SHARE"
    )


class WitnessOptions(JsonOptions):
    """Holds the options of `witness`."""

    run: FileOrObject = declare(REQUIRED, "A run, or its file.", argument=True, metavar="RUN")
    criterion: Text = declare(REQUIRED, "ss, sv, vs or vv, as it was measured.", argument=True, metavar="CRITERION")
    layer: Text = declare(REQUIRED, "The condition layer.", argument=True, metavar="LAYER")
    condition: Integer = declare(REQUIRED, "A neuron of the condition layer.", argument=True, metavar="I")
    decision: Integer = declare(REQUIRED, "A neuron of the next layer.", argument=True, metavar="J")


class RankOutputOptions(SampleOptions, HtmlOptions):
    """Holds the options of `rank` that apply to a stored run as well as to a model."""

    heading = "Ranking"
    run: FileOrObject = declare(
        None, "A run file to rank, in place of a model and a suite.", argument=True, metavar="RUN", in_python=False
    )
    by: Text = declare(
        "gini", "The method: gini, margin, entropy, confidence, gaps, dsa (or surprise), lsa, mdsa, coverage or random."
    )
    keep_copies: Switch = declare(False, "Leave copies and near-copies where their scores put them.")
    out: Document | None = declare(None, "Write the order as CSV.")
    top: Integer | None = declare(
        None, "Put only this many inputs in the CSV file and on the page.", minimum=1, needs=["out", "html"]
    )


class RankOptions(CoverageOptions, RankOutputOptions):
    """Holds the options of `rank`."""

    heading = "Ranking"
    model: ModelSpec = declare(None, MODEL_HELP)
    test: Data = declare(None, TEST_HELP)

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if self.run is not None:
            about_measuring = self.keywords(CoverageOptions).keys() - {"samples", "seed", "progress"}
            reasons |= dict.fromkeys(about_measuring, "the run has been measured already")
        elif self.by.lower() in ("gini", "margin", "entropy", "random"):
            about_reference = ["train", "profile", *TRAIN_DATA_OPTIONS]
            reasons |= dict.fromkeys(about_reference, f"ranking by {self.by} needs no reference data")
        return reasons


class DiversityOptions(ModelArgument, SuiteArgument, ModelOptions, ReferenceOptions):
    """Holds the options of `diversity`."""

    ignored = TRAIN_DATA_OPTIONS | {"train", "profile", "samples"}


class MinimizeOptions(ModelArgument, SuiteArgument, CoverageOptions, JsonOptions):
    """Holds the options of `minimize`."""

    heading = "Subset"
    ignored = frozenset({"samples"})
    keep_failures: Switch = declare(False, "Also keep every input that the model gets wrong.")
    out: File | None = declare(
        None, "Write the subset: an .npz file, a table, or for image folders a new folder.", metavar="PATH"
    )
