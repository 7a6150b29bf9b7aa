"""Sets up a second model beside the one under test, and records how the one under test was fed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.data.batch import Batch
from nncov.errors import UsageError, option
from nncov.io.files import PathLike
from nncov.models.encoders import NumericEncoder
from nncov.models.loader import ModelLike, load_model
from nncov.runs.origin import Origin

_SHARED_OPTIONS = ("bounds", "channels", "batch_size", "device", "seed", "task", "output")


def second_model(extractor: ActivationExtractor, model: ModelLike, weights: PathLike | None) -> ActivationExtractor:
    """Load another model for the same inputs. It gets the first one's preprocessing, unless it brings its own."""
    first = extractor.runner.model
    second = load_model(model, weights=weights)
    if second.module is first.module:
        raise UsageError(f"Both models are the same object, {first.name}. Name a function that builds a new one.")
    if second.mean is None and second.std is None:
        second = replace(second, mean=first.mean, std=first.std)
    if isinstance(second.encoder, NumericEncoder):
        second = replace(second, encoder=first.encoder)
    shared = {name: getattr(extractor.options, name) for name in _SHARED_OPTIONS}
    return ActivationExtractor(second, ModelOptions(**shared))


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
    return {
        "model": origin.model,
        "weights": origin.weights,
        **origin.settings,
        "bounds": extractor.options.bounds,
        "channels": inputs.channels or extractor.options.channels,
        "made_for_model": inputs.made_for_model,
        "records": inputs.records.schema() if inputs.records and inputs.inputs is None else None,
    }


def low_accuracy_advice() -> str:
    """Return the sentence that lists the usual causes of a model being wrong on nearly everything."""
    return (
        f"Check the preprocessing ({option('mean')}, {option('std')}, {option('channels')}), the weights, "
        f"and the label order ({option('classes')})."
    )
