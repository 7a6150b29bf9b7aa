"""Holds the result of `train`. This module needs no torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nncov.errors import ResultWarning
from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_to_json,
    data_frame,
    to_json_dict,
    warnings_to_json,
)

if TYPE_CHECKING:
    import pandas as pd

    from nncov.models.model import Model


@dataclass(frozen=True)
class TrainingResult(BaseResult):
    """This is what `nncov.train` returns.

    Example:
        result = nncov.train("zoo:digits-cnn", "train.npz", test="test.npz")
        nncov.measure(result.model, "test.npz")
    """

    model: "Model" = field(repr=False)
    """The trained model, which every function of nncov takes. Its `module` is the network itself."""
    inputs: int
    """The number of labelled inputs that it learnt from."""
    epochs: int
    accuracy: float | None
    """The accuracy on the test data, or else on the training data. A generator has none."""
    accuracy_on: str
    """Which data `accuracy` is on: "test" or "train"."""
    losses: tuple[float, ...]
    """The mean loss of each epoch."""
    seconds: float
    warnings: tuple[ResultWarning, ...]
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""
        values = {
            "format": JSON_FORMAT,
            "model": self.model.name,
            "inputs": self.inputs,
            "epochs": self.epochs,
            "accuracy": self.accuracy,
            "accuracy_on": self.accuracy_on,
            "losses": self.losses,
            "seconds": self.seconds,
            **warnings_to_json(self.warnings),
            **assumptions_to_json(self.assumptions),
        }
        return to_json_dict(values)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each epoch, counted from 1, with its mean loss."""
        return data_frame(list(enumerate(self.losses, start=1)), ["epoch", "loss"])
