"""Tasks that several studies have."""

from collections.abc import Mapping
from typing import Any

from nncov.studies.plan import TRAINING_KEYS, Plan
from nncov.studies.tasks import Task, Workplace
from nncov.training.driver import train


def weights_of(model: Mapping[str, Any], plan: Plan) -> Any:
    """The task that trains the model if it has `epochs`, or else the weights that it was given, if any."""
    if "epochs" not in model:
        return model.get("weights")
    how = {key: model[key] for key in ("model", "weights", *TRAINING_KEYS) if key in model}
    arguments = {**plan.data[model["data"]], **how, "seed": plan.parameters["seed"]}
    return Task(f"train {model['name']}", trained, arguments, ".safetensors")


def trained(place: Workplace, **arguments: Any) -> dict[str, Any]:
    return train(**arguments, out=place.file, resume=True, device=place.device, progress=place.progress).to_dict()
