"""What the tasks of several studies share."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.config.study_options import TrainOptions
from nncov.criteria.base import Criterion
from nncov.criteria.registry import create_criterion, registered_criteria
from nncov.data.batch import Batch
from nncov.data.suite import Suite
from nncov.errors import NncovError, format_list
from nncov.io.user_code import load_object, names_user_code
from nncov.studies.plan import TRAINING_KEYS, Plan
from nncov.studies.tasks import Task, Workplace
from nncov.studies.variation import at_size
from nncov.training.trainer import train_model

MAX_BYTES = 2**32


def weights_of(model: Mapping[str, Any], plan: Plan) -> Any:
    """The task that trains the model if it has `epochs`, or else the weights that it was given, if any."""
    if "epochs" not in model:
        return model.get("weights")
    how = {key: model[key] for key in ("model", "weights", *TRAINING_KEYS) if key in model}
    arguments = {**plan.data[model["data"]], **how, "seed": plan.parameters["seed"]}
    if model["model"].startswith("zoo:generator"):
        del arguments["test"]  # It has no accuracy.
    return Task(f"train {model['name']}", trained, arguments, ".safetensors")


def trained(place: Workplace, **arguments: Any) -> dict[str, Any]:
    options = TrainOptions(**arguments, out=place.file, resume=True, device=place.device, progress=place.progress)
    return train_model(options).to_dict()


def about(model: Mapping[str, Any]) -> dict[str, Any]:
    return {"model": model["name"], "family": model["family"], "data": model["data"]}


def subject_of(model: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    """The arguments by which a task finds its model and its data."""
    own = {"model": model["model"], "layers": model.get("layers"), "weights": weights_of(model, plan)}
    return {**plan.data[model["data"]], **own, "seed": plan.parameters["seed"]}


def opened(place: Workplace, subject: Mapping[str, Any], most: int) -> tuple[ActivationExtractor, Suite, Suite]:
    """The model, `most` inputs of the reference, and the suite. One image folder given as both is dealt out in turn."""
    options: Any = {**options_of(subject), "device": place.device}
    # Weights are loaded into a module, and the caller's own must stay as it is.
    model = subject["model"] if subject.get("weights") is None else copy.deepcopy(subject["model"])
    extractor = ActivationExtractor(model, ModelOptions.parse(options))
    reference, suite = extractor.reader.open(subject["train"], "train"), extractor.reader.open(subject["test"])
    reference = replace(reference, limit=min(most, reference.limit or most))
    if isinstance(folder := subject["train"], Path) and folder.is_dir() and reference.names == suite.names:
        return extractor, replace(reference, shard=(0, 2)), replace(suite, shard=(1, 2))
    return extractor, reference, suite


def pool_of(extractor: ActivationExtractor, suite: Suite) -> Batch:
    """The suite in memory, to draw from. The extractor must be running."""
    parts, held, name = list[Batch](), 0, format_list(suite.names)
    for batch in suite.batches(None):
        if batch.records is None and not hasattr(batch.inputs, "shape"):
            raise NncovError(f"This study needs inputs that are one array, texts or a table, and {name} is none.")
        parts.append(at_size(extractor, batch))
        if getattr(parts[-1].inputs, "shape", ())[1:] != getattr(parts[0].inputs, "shape", ())[1:]:
            raise NncovError(f"The inputs of {name} differ in size. Give them one, with --image-size.")
        if (held := held + getattr(parts[-1].inputs, "nbytes", 0)) > MAX_BYTES:
            raise NncovError(f"{name} takes more than {MAX_BYTES // 2**30} GiB. Use less, with --limit.")
    if not parts:
        raise NncovError(f"There are no inputs in {name}. Give some.")
    extractor.reader.collect_warnings(suite)
    return Batch.join(parts)


def options_of(subject: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in subject.items() if key not in ("model", "train", "test", *TRAINING_KEYS)}


def criteria_of(specs: Iterable[str]) -> list[Criterion]:
    """A user's own is named as file.py:Class, which a worker on another machine can load too."""
    return [
        create_criterion(load_object(spec) if names_user_code(spec, registered_criteria()) else spec) for spec in specs
    ]
