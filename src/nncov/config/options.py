"""The groups of options that several commands share."""

from nncov.config.declarations import REQUIRED, Options, declare
from nncov.config.value_types import (
    Axis,
    Data,
    Document,
    File,
    FileOrObject,
    FilesOrObjects,
    Function,
    GateLimits,
    ImageSize,
    Integer,
    ModelSpec,
    Modules,
    Names,
    Number,
    NumberOrText,
    Numbers,
    Range,
    Spec,
    Specs,
    Switch,
    Text,
    TextOrObject,
)
from nncov.config.value_types import Progress as Progress

MODEL_HELP = (
    "The model: file.py:factory, package.module:factory, zoo:NAME, timm:NAME, torchvision:NAME, hf:NAME, "
    "a .onnx or .pt2 file, or in Python a module."
)
TEST_HELP = (
    "The suite: .npz, .npy, IDX, a folder of images or audio, a table, .txt, file.py:factory, "
    "or in Python arrays, (x, y), a Dataset or a DataLoader."
)
CRITERION_FLAGS = ["--criterion", "-c"]

# Commands name these sets in their `ignored`.
LAYER_OPTIONS = frozenset({"layers", "activations", "reduce", "trace", "mask"})
TRAIN_DATA_OPTIONS = frozenset({"train_labels", "train_limit"})
TEST_DATA_OPTIONS = frozenset({"labels", "limit"})
TABLE_OPTIONS = frozenset({"label", "text", "columns"})


class ModelArgument(Options):
    """Names the model under test."""

    heading = "Model"
    model: ModelSpec = declare(REQUIRED, MODEL_HELP)


class SuiteArgument(Options):
    """Names the test data."""

    heading = "Data"
    test: Data = declare(REQUIRED, TEST_HELP)


class WeightsOptions(Options):
    """Names the weights to load into the model."""

    heading = "Model"
    weights: File | None = declare(
        None, "The weights: safetensors or a checkpoint, read without running code. FILE:KEY picks one of several."
    )


class PreprocessingOptions(Options):
    """Says how inputs become what the model takes."""

    heading = "Model"
    mean: Numbers | None = declare(None, "Subtract this from each channel, after scaling to [0, 1].", metavar="A,B,C")
    std: Numbers | None = declare(None, "Divide each channel by this.", metavar="A,B,C")
    image_size: ImageSize | None = declare(None, "Resize and centre-crop 8-bit images to this size.")
    encode: ModelSpec = declare(None, "Turn texts or a DataFrame into the model's inputs: file.py:function or hf:NAME.")


class FileLayoutOptions(Options):
    """Says how a file of the user's is laid out, where that is not to be worked out from the file."""

    heading = "Data"
    encoding: Text | None = declare(None, "The encoding of text files that are not in UTF-8, such as cp1251.")
    separator: Text | None = declare(None, "The character between a table's cells, or 'tab'.", metavar="CHARACTER")
    header: NumberOrText = declare(None, "The line of a table's header, from 1, or 'none'.", metavar="LINE")
    sheet: Text | None = declare(None, "The sheet to read from a workbook that has several.")


class DataOptions(FileLayoutOptions):
    """Says how data is read."""

    heading = "Data"
    bounds: Range | None = declare(None, "The valid range of input values, if it is not 0 to 1.")
    label: Text | None = declare(None, "A table's column of labels, or 'none'.", metavar="COLUMN")
    text: Names | None = declare(None, "A table's column of text, or two for pairs.", metavar="COLUMN")
    columns: Names | None = declare(
        None, "A table's input columns, in order. By default, all but the label.", metavar="A,B,..."
    )
    labels: FilesOrObjects = declare(None, "Labels kept apart from the suite, one file for each part.", needs=["test"])
    train_labels: FilesOrObjects = declare(None, "Labels kept apart from the training data.", needs=["train"])
    classes: FileOrObject = declare(None, "Class names and indices, as CSV, JSON or one name on each line.")
    limit: Integer | None = declare(None, "Use only this many inputs from the start of the suite.", needs=["test"])
    train_limit: Integer | None = declare(None, "Use only this many training inputs.", needs=["train"])
    channels: Text | None = declare(None, "Where arrays have their channels, if that is unclear.", metavar="first|last")
    pixel_range: Range | None = declare(None, "The values of black and white in 16-bit, 32-bit and float images.")
    sampling_rate: Integer | None = declare(
        None,
        "The rate of waveforms in arrays, and the rate that audio files are resampled to if the model states none.",
        metavar="HZ",
        minimum=1_000,
        maximum=384_000,
    )
    skip_unreadable: Switch = declare(False, "Name unreadable images, clips and rows with empty cells, and go on.")


class LayerOptions(Options):
    """Says which layers are measured, and how their outputs become neurons."""

    heading = "Layers"
    layers: Names | None = declare(None, "Measure only these layers, or any other modules.", metavar="GLOB")
    activations: Switch = declare(False, "Measure the non-linearities instead of the layers with weights.")
    reduce: Text = declare("mean", "How positions become one neuron: mean, max, last or none.", metavar="HOW")
    trace: Text | None = declare(None, "The layer whose output surprise and region coverage compare.")
    mask: Function | None = declare(None, "Maps a batch's inputs to an (inputs, steps) mask that is false at padding.")


class SampleOptions(Options):
    """Keeps private data out of results."""

    heading = "Data"
    samples: Switch = declare(True, "Keep and show pixels, text and file names. Turn it off for private data.")


class SeedOptions(Options):
    """Makes work repeatable, and reports its progress."""

    heading = "Running"
    seed: Integer = declare(0, "The seed of everything random.", minimum=0, maximum=2**63 - 1)
    progress: Function | None = declare(None, "Is called with the stage, the amount done, and the total or None.")


class DeviceOptions(Options):
    """Says where the model runs."""

    heading = "Running"
    device: TextOrObject = declare(None, "The device: cpu, cuda, cuda:N or mps. By default, the best one present.")


class TaskOptions(Options):
    """Holds the options that only some tasks read. Each is None unless the user gives it."""

    heading = "Task"
    tolerance: Number | None = declare(None, "An input fails if its error is larger than this.", minimum=0)
    threshold: Number | None = declare(None, "A multi-label model predicts a class above this probability, or 0.5.")
    max_new_tokens: Integer | None = declare(None, "Generate at most this many tokens for an input.", minimum=1)
    match: Spec = declare(
        None, "How an answer is matched: exact, normalised, contains, regex or file.py:function.", metavar="HOW"
    )
    chat_template: Text | None = declare(
        None, "A Jinja file with the chat template, or 'none'. By default, the model's own.", metavar="FILE"
    )
    normalise: TextOrObject = declare(
        None, "How transcripts are spelled for comparing: basic, english, none or file.py:function.", metavar="HOW"
    )
    language: Text | None = declare(None, "The language that Whisper transcribes, such as en. By default it guesses.")
    min_score: Number | None = declare(None, "A detector's box is confident from this score on. By default, 0.5.")
    box_format: Text | None = declare(
        None, "How labels write boxes: xyxy, xywh or cxcywh, with n at the end for shares of the image.", metavar="NAME"
    )
    min_iou: Number | None = declare(
        None, "A segmented image fails if its mean IoU is below this. By default it is 0.5.", minimum=0, maximum=1
    )
    ignore_index: Integer | None = declare(None, "The value of the pixels in a mask that do not count. Usually 255.")
    reduce_labels: Switch | None = declare(None, "Ignore 0 in masks, and read 1 as the first class, as in ADE20K.")
    mask_colours: Names | None = declare(
        None, "The colour of each class in RGB masks, in order, as in black,#800000.", metavar="A,B,..."
    )


class ModelOptions(
    WeightsOptions,
    PreprocessingOptions,
    DataOptions,
    SampleOptions,
    LayerOptions,
    TaskOptions,
    DeviceOptions,
    SeedOptions,
):
    """Holds all that `ActivationExtractor` needs to load a model, read data and run the one on the other."""

    heading = "Running"
    task: TextOrObject = declare("auto", "What the output means: a task such as regression, or file.py:Name.")
    output: NumberOrText = declare(
        None, "Which of several outputs holds the scores: its key, or its position from 0.", metavar="KEY"
    )
    scores: Text | None = declare(None, "What the model's scores are.", metavar="logits|probabilities")
    preprocessing: ModelSpec = declare(None, "Resize and normalise images as this model does, such as timm:resnet50.")
    batch_size: Integer | None = declare(None, "Inputs in a batch. By default it suits the layers' size.", minimum=1)
    batch_axis: Axis | None = declare(None, "Set it to 1 if inputs have their time steps first.", minimum=0, maximum=1)


class PluginOptions(Options):
    """Loads the user's own criteria."""

    plugins: Modules | None = declare(None, "Run this .py file or module, to register criteria.", flags=["--plugin"])


class CriteriaOptions(PluginOptions):
    """Chooses coverage criteria."""

    criteria: Specs = declare(None, "A criterion, such as kmnc:k=10, in place of the defaults.", flags=CRITERION_FLAGS)


class ReferenceOptions(Options):
    """Names the reference that criteria are fitted on."""

    heading = "Data"
    train: Data = declare(None, "The reference data that criteria are fitted on, in the same forms as the suite.")
    profile: FileOrObject = declare(None, "The fitted reference. It is written if there is reference data, else read.")

    @property
    def has_reference(self) -> bool:
        return self.train is not None or self.profile is not None


class ClusterOptions(Options):
    """Spreads work over Dask workers."""

    heading = "Running"
    workers: Integer | None = declare(None, "Work in this many processes, on a Dask cluster started here.")
    scheduler: Text | None = declare(None, "Work on the Dask cluster at this address.", metavar="ADDRESS")


class ResumeOptions(Options):
    """Continues interrupted work."""

    heading = "Running"
    resume: Switch = declare(False, "Go on with the interrupted work that has the same output path.")


class JsonOptions(Options):
    """Holds the outputs that every command has."""

    heading = "Output"
    # pydantic's models have a method called json.
    json_file: Document | None = declare(None, "Write the result as JSON.", name="json")
    quiet: Switch = declare(False, "Show no summary and no progress bar.", flags=["--quiet", "-q"], in_python=False)


class HtmlOptions(JsonOptions):
    """Adds an HTML report to the outputs."""

    html: Document | None = declare(None, "Write a self-contained HTML report.")


class GateOptions(HtmlOptions):
    """Adds gates, and the documents that a CI job publishes, to the outputs."""

    fail_under: GateLimits = declare(None, "Fail a gate if a criterion or a metric is worse than this, as in kmnc=0.8.")
    markdown: Document | None = declare(None, "Write a summary for a pull request.")
    junit: Document | None = declare(None, "Write JUnit XML, with a test for each gate.")
