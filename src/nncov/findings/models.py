"""Sets up a second model beside the one under test, and records how the one under test was fed."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.data.batch import Batch
from nncov.errors import NncovError, UsageError, format_list, option
from nncov.io.files import PathLike
from nncov.models.encoders import NumericEncoder
from nncov.models.loader import ModelLike, load_model
from nncov.models.model import Model
from nncov.results import to_json_value
from nncov.runs.origin import Origin

_SHARED_OPTIONS = ("bounds", "channels", "batch_size", "device", "seed", "task", "output", "sampling_rate")


def second_model(extractor: ActivationExtractor, model: ModelLike, weights: PathLike | None) -> ActivationExtractor:
    """Load another model for the same inputs. It gets the first one's preprocessing, unless it brings its own."""
    first = extractor.runner.model
    second = load_model(model, weights=weights)
    if second.module is first.module:
        raise UsageError(f"Both models are the same object, {first.name}. Name a function that builds a new one.")
    require_same_class_order(second, first.classes.names if first.classes else {}, first.name)
    # A graph that scales its own pixels takes the place of the first model's normalisation.
    normalises_itself = second.scales_pixels and not first.scales_pixels
    if second.mean is None and second.std is None and not normalises_itself:
        second = replace(second, mean=first.mean, std=first.std, reverses_channels=first.reverses_channels)
    if first.resize is not None and second.resize is None and second.image_size in (None, first.image_size):
        second = replace(second, image_size=first.image_size, resize=first.resize)
    if isinstance(second.encoder, NumericEncoder):
        second = replace(second, encoder=first.encoder)
    shared = {name: getattr(extractor.options, name) for name in (*_SHARED_OPTIONS, *extractor.task.option_names)}
    if extractor.task.has_outcomes:
        shared["classes"] = extractor.options.classes
    if second.name == first.name:  # Another architecture may give logits where the first gives probabilities.
        shared["scores"] = extractor.options.scores
    if second.resize is not None and second.image_size == first.image_size:
        shared["image_size"] = first.image_size  # This confirms the size of images that the first model has resized.
    return ActivationExtractor(second, ModelOptions(**shared))


def require_same_class_order(model: Model, class_names: Mapping[int, str], origin: str) -> None:
    """Raise an error if a model has the classes of `origin` in another order, so that their indices mean others."""
    if model.classes is None:
        return
    indices = [model.classes.index(name) for name in class_names.values()]
    if None not in indices and indices != list(class_names):
        raise NncovError(
            f"The classes of {model.name} are in the order {format_list(model.classes.names.values())}, and those of "
            f"{origin} in the order {format_list(class_names.values())}. Give a module that returns its scores in "
            "the latter order."
        )


@contextmanager
def running_together(*extractors: ActivationExtractor | None) -> Iterator[None]:
    """Enter `running` on each of the extractors that is not None."""
    with ExitStack() as stack:
        for extractor in extractors:
            if extractor is not None:
                stack.enter_context(extractor.running())
        yield


def replay_settings(extractor: ActivationExtractor, inputs: Batch) -> dict[str, Any]:
    """Return what a findings folder stores so that `replay` can feed its inputs to a model in the same way.

    `StoredReplaySettings` is the schema of the keys that `replay` reads.
    """
    origin = Origin.of(extractor)
    model = extractor.runner.model
    switches = {"scales_pixels": model.scales_pixels, "reverses_channels": model.reverses_channels}
    settings = {
        "model": origin.model,
        "weights": origin.weights,
        **origin.checkpoint_settings(),
        **{name: True for name, is_on in switches.items() if is_on},
        "bounds": extractor.options.bounds,
        "channels": inputs.channels or extractor.options.channels,
        "made_for_model": inputs.made_for_model,
        "records": inputs.records.schema() if inputs.records and inputs.inputs is None else None,
        **({"sampling_rate": inputs.sampling_rate} if inputs.sampling_rate else {}),
    }
    if extractor.task.has_outcomes:
        settings["task_options"] = _task_options(extractor)
        if extractor.reader.classes is not None:  # A task may need them to decode, as it does tags or letters.
            settings["listed_classes"] = to_json_value(extractor.reader.classes.names)
    return settings


def _task_options(extractor: ActivationExtractor) -> dict[str, Any]:
    """Return the options that the user gave for the task. A function is only named, since it cannot be stored."""
    given = {name: getattr(extractor.options, name, None) for name in extractor.task.option_names}
    return {
        name: f"python:{getattr(value, '__name__', 'function')}" if callable(value) else to_json_value(value)
        for name, value in given.items()
        if value is not None
    }


def low_accuracy_advice() -> str:
    """Return the sentence that lists the usual causes of a model being wrong on nearly everything."""
    return (
        f"Check the preprocessing ({option('mean')}, {option('std')}, {option('channels')}), the weights, "
        f"and the label order ({option('classes')})."
    )
