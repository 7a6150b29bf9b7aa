"""Describes a job's model and data, trains the model if the plan says so, and loads both inside the job."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nncov.capture.blocks import ActivationBlock
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.config.study_options import TrainOptions
from nncov.criteria.base import Criterion
from nncov.criteria.registry import create_criterion, registered_criteria
from nncov.data.batch import Batch
from nncov.data.suite import Suite
from nncov.errors import NncovError, format_list, option
from nncov.io.user_code import load_object, names_user_code
from nncov.studies.common.jobs import Job, JobContext, JobKind, JobResult
from nncov.studies.common.plan import StudyPlan
from nncov.studies.common.plan_schema import ModelEntry
from nncov.tasks.base import Task
from nncov.training.trainer import train_model

MAX_BYTES_IN_MEMORY = 2**32
_NOT_MODEL_OPTIONS = ("model", "train", "test", "epochs", "learning_rate", "augment")


class LoadedSetup(NamedTuple):
    """This is a job's model and data, ready for use."""

    extractor: ActivationExtractor
    reference: Suite
    test: Suite


def build_setup(model: ModelEntry, plan: StudyPlan[Any]) -> dict[str, Any]:
    """Return the `setup` of a job on this model."""
    return {
        **plan.data[model.data],
        "model": model.model,
        "layers": model.layers,
        "weights": weights_or_training_job(model, plan),
        "seed": plan.parameters_for(model).seed,
    }


def weights_or_training_job(model: ModelEntry, plan: StudyPlan[Any]) -> Any:
    """Return the job that trains the model if it has `epochs`, and otherwise its weights, if it has any."""
    if model.epochs is None:
        return model.weights
    setup = {**plan.data[model.data], **model.training_options()}
    setup["model"] = model.model
    setup["seed"] = plan.parameters_for(model).seed
    if model.weights is not None:
        setup["weights"] = model.weights
    if model.model.startswith("zoo:generator"):
        del setup["test"]  # A generator has no accuracy.
    return Job(f"train {model.name}", TRAIN, setup)


def train_and_save(context: JobContext, **overrides: Any) -> JobResult:
    """Train the job's model, going on from a checkpoint if there is one, and save the weights as the job's file."""
    keywords = {**context.setup, **overrides, "device": context.device, "progress": context.progress}
    return train_model(TrainOptions(**keywords, out=context.output_path, resume=True)).to_dict()


TRAIN = JobKind("trained", train_and_save, ".safetensors")


def model_labels(model: ModelEntry) -> dict[str, Any]:
    """Return the columns that name a model in the study's table."""
    return {"model": model.name, "family": model.family, "data": model.data}


def model_options(setup: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a job's setup that `ModelOptions` declares."""
    return {key: value for key, value in setup.items() if key not in _NOT_MODEL_OPTIONS}


def load_setup(context: JobContext, reference_size: int = 1, **overrides: Any) -> LoadedSetup:
    """Load the job's model, and open its test data and the first `reference_size` inputs of its training data."""
    setup = context.setup
    model = setup["model"]
    if setup.get("weights") is not None:
        model = copy.deepcopy(model)  # Weights are loaded in place, and the caller's module must stay as it is.
    options = ModelOptions.parse({**model_options(setup), **overrides, "device": context.device})
    extractor = ActivationExtractor(model, options)
    reference = limit_suite(extractor.reader.open(setup["train"], "train"), reference_size)
    test = extractor.reader.open(setup["test"])
    if isinstance(setup["train"], Path) and setup["train"].is_dir() and reference.names == test.names:
        # One image folder was given as both, so its images go to the two in turn.
        return LoadedSetup(extractor, replace(reference, shard=(0, 2)), replace(test, shard=(1, 2)))
    return LoadedSetup(extractor, reference, test)


def limit_suite(suite: Suite, size: int) -> Suite:
    """Return the first `size` inputs of a suite, or fewer if it has a lower limit already."""
    return replace(suite, limit=min(size, suite.limit or size))


def read_into_memory(extractor: ActivationExtractor, suite: Suite) -> Batch:
    """Read a whole suite into one batch, to draw inputs from. The extractor must be running."""
    suite_name = format_list(suite.names)
    batches: list[Batch] = []
    total_bytes = 0
    for batch in suite.batches(None):
        if batch.records is None and not hasattr(batch.inputs, "shape"):
            raise NncovError(f"This study needs one array, texts or a table, and {suite_name} is none of those.")
        batches.append(resize_for_model(extractor, batch))
        if batches[-1].input_shape != batches[0].input_shape:
            raise NncovError(f"The inputs of {suite_name} differ in size. Give them one with {option('image_size')}.")
        total_bytes += getattr(batches[-1].inputs, "nbytes", 0)
        require_fits_in_memory(total_bytes, suite)
    if not batches:
        raise NncovError(f"There are no inputs in {suite_name}. Give some.")
    extractor.reader.collect_warnings(suite)
    return Batch.join(batches)


def require_fits_in_memory(total_bytes: int, suite: Suite) -> None:
    """Raise an error if the inputs that were read from a suite are too large to keep."""
    if total_bytes > MAX_BYTES_IN_MEMORY:
        raise NncovError(
            f"{format_list(suite.names)} takes more than {MAX_BYTES_IN_MEMORY // 2**30} GiB. "
            f"Use fewer inputs, with {option('limit')}."
        )


def resize_for_model(extractor: ActivationExtractor, batch: Batch) -> Batch:
    """Resize 8-bit images now. Once noise has made floats of them, the preprocessor would leave their size alone."""
    is_8_bit = isinstance(batch.inputs, Tensor) and batch.inputs.dtype == torch.uint8
    return extractor.runner.resize_to_model(batch) if is_8_bit else batch


def count_failures(task: Task, block: ActivationBlock) -> int:
    """Return how many inputs of a block the model fails on."""
    outputs = block.activations.outputs
    if outputs is None:
        return 0
    return int(task.failed(task.predict(outputs).cpu(), block.labels).sum())


def load_criteria(specs: Iterable[str]) -> list[Criterion]:
    """Create criteria. A user's criterion is named as file.py:Class, which a worker on another machine can load too."""
    return [
        create_criterion(load_object(spec) if names_user_code(spec, registered_criteria()) else spec) for spec in specs
    ]
