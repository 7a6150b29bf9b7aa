"""The options of the commands that search for failures by fuzzing or attacks, replay them, and estimate robustness."""

from nncov.config.declarations import REQUIRED, Options, declare
from nncov.config.options import (
    LAYER_OPTIONS,
    TABLE_OPTIONS,
    TEST_DATA_OPTIONS,
    TRAIN_DATA_OPTIONS,
    HtmlOptions,
    JsonOptions,
    ModelArgument,
    ModelOptions,
    PluginOptions,
    ReferenceOptions,
    ResumeOptions,
    SuiteArgument,
)
from nncov.config.value_types import (
    Document,
    File,
    Folder,
    Function,
    GateLimits,
    Integer,
    ModelSpec,
    Names,
    Number,
    NumberOrText,
    Numbers,
    Specs,
    Switch,
    Text,
    TextOrObject,
)

_SEARCH_OPTIONS = (
    *("guide", "budget", "time", "control", "validity", "shrink", "test_causes", "oracles", "judge"),
    *("judge_weights", "train", "profile", "watch", *TRAIN_DATA_OPTIONS),
)


class OracleOptions(Options):
    """Says what counts as a failure."""

    heading = "Failures"
    oracles: Specs = declare(
        None, "What counts as a failure: label, finite, or file.py:function.", flags=["--oracle"], metavar="NAME"
    )
    against: ModelSpec = declare(None, "A second model. An input fails where the two disagree.")
    against_weights: File | None = declare(None, "The weights of that second model.", needs=["against"])


class SweepOptions(Options):
    """Turns `fuzz` into a sweep, and holds its gates."""

    heading = "Sweep"
    sweep: Switch = declare(
        False, "Do not search, but measure the task's metric on all inputs under each mutator at five strengths."
    )
    fail_under: GateLimits = declare(
        None,
        "Fail a gate if the metric is worse than this under any mutator, or as in fog@0.4=0.8 under one up to a "
        "strength.",
        metavar="[NAME=]VALUE",
    )
    max_drop: GateLimits = declare(
        None, "Fail a gate if the metric is worse than its clean value by more than this.", metavar="[NAME=]VALUE"
    )
    max_regression: GateLimits = declare(
        None, "Fail a gate if the metric is worse than the second model's by more than this.", metavar="[NAME=]VALUE"
    )
    markdown: Document | None = declare(None, "Write a sweep's summary for a pull request.")
    junit: Document | None = declare(None, "Write JUnit XML, with a test for each gate of a sweep.")


class FuzzOptions(
    ModelArgument,
    SuiteArgument,
    SweepOptions,
    OracleOptions,
    ModelOptions,
    ReferenceOptions,
    PluginOptions,
    ResumeOptions,
    HtmlOptions,
):
    """Holds the options of `fuzz`."""

    heading = "Search"
    guide: TextOrObject = declare(
        None, "What guides the search: auto (the default), none, margin, transfer, a criterion, or margin+CRITERION."
    )
    budget: Integer | None = declare(None, "Judge this many mutants. It is 20,000 unless a time is given.")
    time: Number | None = declare(None, "Search for this many seconds.", metavar="S")
    control: Switch = declare(False, "Also run the unguided fuzzer at the same budget.")
    preset: Text = declare("default", "Choose nlc-paper for the settings of NLC's authors.")
    mutators: Specs = declare(
        None, "Use only these mutators: names, camera, weather, file.py:Class, or all.", flags=["--mutator"]
    )
    validity: Text | None = declare(None, "Other bounds on a mutant, such as rms=0.05,steps=2.", metavar="K=V,...")
    free: Names | None = declare(None, "Columns whose category may be swapped.", metavar="A,B,...")
    freeze: Names | None = declare(None, "Columns of numbers that must not change.", metavar="A,B,...")
    shrink: Switch = declare(True, "Make each finding as close to its seed as possible before storing it.")
    test_causes: Switch = declare(True, "Test the commonest causes of the findings on other seeds.")
    tolerance: Number | None = declare(None, "An input fails if its error, or else an output's change, is larger.")
    judge: ModelSpec = declare(None, "A second model that rates how natural the findings are.")
    judge_weights: File | None = declare(None, "The weights of the judge.", needs=["judge"])
    out: Folder | None = declare(None, "A new folder for the findings and a report.", command_default="nncov-findings")
    watch: Function | None = declare(None, "Is called with a dict of counts after each round.")

    def unused(self) -> dict[str, str]:
        if not self.sweep:
            return super().unused() | dict.fromkeys(["markdown", "junit"], "only a sweep writes it")
        return super().unused() | dict.fromkeys(_SEARCH_OPTIONS, "a sweep does not search")


class ReplayOptions(ModelArgument, OracleOptions, ModelOptions, JsonOptions):
    """Holds the options of `replay`."""

    # The folder holds the inputs, ready to be run.
    ignored = (
        LAYER_OPTIONS
        | TEST_DATA_OPTIONS
        | TRAIN_DATA_OPTIONS
        | TABLE_OPTIONS
        | {"classes", "skip_unreadable", "samples", "encoding", "separator", "header", "sheet", "pixel_range"}
    )
    folder: Folder = declare(REQUIRED, "The folder that fuzz or attack wrote.", argument=True)


class AttackChoiceOptions(Options):
    """Chooses attacks and their budgets."""

    heading = "Attacks"
    attacks: Specs = declare(
        None,
        "An attack: auto (recommended), apgd, apgd-t, square, fgsm, bim, pgd, jsma, cw, or a function as "
        "file.py:function. The default is a quick look with pgd.",
        flags=["--attack", "-a"],
    )
    eps: Numbers | None = declare(None, "The budgets of the attacks that name none, such as 2/255,8/255.")
    round: Switch = declare(True, "Round examples of 8-bit data to 8 bits, so that they can be saved as images.")


class AttackOptions(ModelArgument, SuiteArgument, AttackChoiceOptions, ModelOptions, HtmlOptions):
    """Holds the options of `attack`."""

    heading = "Output"
    ignored = LAYER_OPTIONS | TRAIN_DATA_OPTIONS
    out: Folder | None = declare(None, "A new folder for the examples and a report.")


class RobustnessOptions(ModelArgument, SuiteArgument, ModelOptions, HtmlOptions):
    """Holds the options of `robustness`."""

    heading = "CLEVER"
    ignored = LAYER_OPTIONS | TRAIN_DATA_OPTIONS | {"samples"}
    norm: NumberOrText = declare(2, "The norm in which distances are measured.", metavar="1|2|inf")
    radius: Number | None = declare(
        None,
        "The radius of the ball. By default it is 40, 2 or 0.1 times the input range, for the norms 1, 2 and inf.",
        metavar="R",
    )
    batches: Integer = declare(20, "The number of sets of points for each input.")
    samples_per_batch: Integer = declare(
        16, "The number of points in a set.", flags=["--samples", "--samples-per-batch"]
    )
    rivals: Integer = declare(9, "Look at this many other classes, those with the largest logits.")
    target: Integer | None = declare(None, "Look at this class only.", metavar="CLASS")

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if self.target is not None:
            reasons["rivals"] = "only the target class is looked at"
        return reasons


class DefenceOptions(ModelArgument, SuiteArgument, AttackChoiceOptions, ModelOptions, HtmlOptions):
    """Holds the options of `defence`."""

    heading = "Model"
    ignored = LAYER_OPTIONS | TRAIN_DATA_OPTIONS | {"samples"}
    defended: ModelSpec = declare(None, "The defended model. By default it is built like the original.")
    defended_weights: File | None = declare(None, "The weights of the defended model.")

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if not (self.attacks or self.eps):
            reasons["round"] = "no attack was asked for"
        return reasons
