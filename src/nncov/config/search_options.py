"""The options of the commands that search for failures and replay them."""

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
    File,
    Folder,
    Function,
    Integer,
    ModelSpec,
    Names,
    Number,
    Specs,
    Switch,
    Text,
    TextOrObject,
)


class OracleOptions(Options):
    """Says what counts as a failure."""

    heading = "Failures"
    oracles: Specs = declare(
        None, "What counts as a failure: label, finite, or file.py:function.", flags=["--oracle"], metavar="NAME"
    )
    against: ModelSpec = declare(None, "A second model. An input fails where the two disagree.")
    against_weights: File | None = declare(None, "The weights of that second model.", needs=["against"])


class FuzzOptions(
    ModelArgument,
    SuiteArgument,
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
        None, "What guides the search: auto (the default), none, margin, a criterion, or margin+CRITERION."
    )
    budget: Integer | None = declare(None, "Judge this many mutants. It is 20,000 unless a time is given.")
    time: Number | None = declare(None, "Search for this many seconds.", metavar="S")
    control: Switch = declare(False, "Also run the unguided fuzzer at the same budget.")
    preset: Text = declare("default", "Choose nlc-paper for the settings of NLC's authors.")
    mutators: Specs = declare(None, "Use only these mutators: names, file.py:Class, or all.", flags=["--mutator"])
    validity: Text | None = declare(None, "Other bounds on a mutant, such as rms=0.05,steps=2.", metavar="K=V,...")
    free: Names | None = declare(None, "Columns whose category may be swapped.", metavar="A,B,...")
    freeze: Names | None = declare(None, "Columns of numbers that must not change.", metavar="A,B,...")
    shrink: Switch = declare(True, "Make each finding as close to its seed as possible before storing it.")
    tolerance: Number | None = declare(None, "An input fails if an output moves by more than this.")
    judge: ModelSpec = declare(None, "A second model that rates how natural the findings are.")
    judge_weights: File | None = declare(None, "The weights of the judge.", needs=["judge"])
    out: Folder | None = declare(None, "A new folder for the findings and a report.", command_default="nncov-findings")
    watch: Function | None = declare(None, "Is called with a dict of counts after each round.")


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
