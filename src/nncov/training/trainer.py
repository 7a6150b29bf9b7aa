"""`train`."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from nncov.adversarial.attacks import AttackLike, create_attacks
from nncov.adversarial.attacks.base import Attack
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.data.items import Arity
from nncov.data.suite import open_suite
from nncov.errors import NncovError, UsageError, suggest_choice
from nncov.io.files import PathLike
from nncov.io.storage import check_replaceable
from nncov.models.loader import ModelLike
from nncov.models.model import Model
from nncov.models.module_state import eval_mode
from nncov.models.weights import write_weights
from nncov.models.wrappers import fingerprint
from nncov.models.zoo import unset_parameters
from nncov.results import to_json_dict, to_json_value
from nncov.runs.origin import Origin
from nncov.training.examples import AUGMENTATIONS
from nncov.training.lessons import lesson_for
from nncov.training.loop import Schedule, optimise

FRESH_RATE, TUNING_RATE, BATCH_SIZE = 5e-3, 3e-4, 64


@dataclass(frozen=True)
class Training:
    model: Model = field(repr=False)
    inputs: int
    epochs: int
    accuracy: float | None
    """On `test`, or without one on the training data. A generator has none."""
    accuracy_on: str
    losses: tuple[float, ...]
    seconds: float
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` writes it."""
        return to_json_dict({"format": 1, **vars(self), "model": self.model.name})


def train(
    model: ModelLike,
    train: Any,
    *,
    test: Any = None,
    extra: Any = None,
    epochs: int = 5,
    learning_rate: float | None = None,
    augment: str | Iterable[str] | None = None,
    adversarial: AttackLike | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    **options: Any,
) -> Training:
    """Train a classifier or the zoo's generator, and write safetensors to `out`. A module is trained in place.

    `extra` is more labelled data, such as a findings folder. With `adversarial`, such as 'pgd:eps=8/255,steps=7',
    each batch is replaced by that attack's examples.
    """
    kinds = [augment] if isinstance(augment, str) else list(augment or ())
    pretrained = options.get("weights") is not None or str(model).startswith(("timm:", "torchvision:", "hf:"))
    rate = (TUNING_RATE if pretrained else FRESH_RATE) if learning_rate is None else learning_rate
    attack = _checked(epochs, rate, kinds, adversarial, options)
    checkpoint = _checkpoint(out, resume, options.get("weights"))
    extractor = ActivationExtractor(
        _sized_for_data(model, train, options),
        ModelOptions.parse(options),
        init_seed=options.get("seed", 0),
    )
    module, began = extractor.runner.module, time.perf_counter()
    extractor.reader.arity = Arity()  # A generator takes classes too, but learns from (pictures, labels).
    suites = [extractor.reader.open(train, "train"), *([] if extra is None else [extractor.reader.open_other(extra)])]
    lesson = lesson_for(extractor, suites, None if test is None else extractor.reader.open(test), kinds, attack)
    schedule = Schedule(
        len(lesson.examples), epochs, options.get("batch_size") or BATCH_SIZE, rate, extractor.options.seed
    )
    settings = {**vars(schedule), **Origin.of(extractor).settings, "augment": kinds, "attack": attack and attack.label}
    settings = to_json_value(settings | {"data": lesson.fingerprint, "weights": fingerprint(module)})
    with eval_mode(lesson.learner, extractor.runner.device, extractor.options.seed, learning=True):
        losses = optimise(
            lesson.learner,
            lesson.loss_of,
            schedule,
            checkpoint,
            settings,
            partial(extractor.report_progress, "Training"),
        )
    if out is not None and checkpoint is not None:
        write_weights(module, out)
        checkpoint.unlink(missing_ok=True)
    warnings = tuple(text for text in extractor.warnings() if "is untrained" not in text)
    return Training(
        model=replace(extractor.runner.model, warnings=()),
        inputs=schedule.inputs,
        epochs=epochs,
        accuracy=lesson.accuracy(),
        accuracy_on="train" if test is None else "test",
        losses=tuple(losses),
        seconds=time.perf_counter() - began,
        warnings=warnings,
    )


def _checked(
    epochs: int, rate: float, kinds: list[str], attack: AttackLike | None, options: Mapping[str, Any]
) -> Attack | None:
    if not (1 <= epochs <= 100_000 and 0 < rate < float("inf")):
        raise UsageError("--epochs must be from 1 to 100,000, and --learning-rate above 0.")
    for kind in set(kinds) - set(AUGMENTATIONS):
        raise UsageError(f"Unknown augmentation '{kind}'. {suggest_choice(kind, AUGMENTATIONS)}")
    attacks = [] if attack is None else create_attacks(attack, None, options.get("bounds"))
    if len(attacks) > 1:
        raise UsageError("--adversarial needs one budget, as in pgd:eps=8/255,steps=7.")
    return attacks[0] if attacks else None


def _checkpoint(out: PathLike | None, resume: bool, start: PathLike | None) -> Path | None:
    if out is None:
        if resume:
            raise UsageError("resume needs the path of the weights being made. Give out.")
        return None
    if start is not None and Path(start).resolve() == Path(out).resolve():
        raise NncovError(f"{out} holds the weights to start from, and is kept. Choose another --out.")
    check_replaceable(out, "weights")
    checkpoint = Path(f"{out}.checkpoint")
    if checkpoint.exists() and not resume:
        raise NncovError(f"{checkpoint} holds unfinished training. Go on with --resume, or delete it.")
    return checkpoint


def _sized_for_data(model: ModelLike, data: Any, options: Mapping[str, Any]) -> ModelLike:
    """A zoo network without weights takes the colours and classes of data that can be read twice."""
    if not (isinstance(model, str) and model.startswith("zoo:")) or options.get("weights") or hasattr(data, "__next__"):
        return model
    if not (wanted := unset_parameters(model.removeprefix("zoo:")) & {"channels", "classes"}):
        return model
    bare = ActivationExtractor(model, ModelOptions.parse(options))
    # Only colours and labels are wanted, so pictures of any size will do.
    reading = replace(
        bare.reader.read_options("train"), arity=Arity(), channels=None, resize=lambda image: image.resize((8, 8))
    )
    found = {"classes": 2, "channels": 0}
    for batch in open_suite(data, reading, options.get("train_labels")).batches(None):
        shape: tuple[int, ...] = getattr(batch.inputs, "shape", ())
        found["channels"] = min(shape[1], shape[3]) if len(shape) == 4 else 1
        found["classes"] = max(found["classes"], 0 if batch.labels is None else int(batch.labels.max()) + 1)
    params = ",".join(f"{key}={found[key]}" for key in sorted(wanted) if found[key])
    return f"{model}{',' if model.count(':') > 1 else ':'}{params}"
