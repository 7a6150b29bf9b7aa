"""Trains a model as the options of `train` ask, and writes its weights."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nncov.adversarial.attacks import create_attacks
from nncov.adversarial.attacks.base import Attack
from nncov.capture.extractor import ActivationExtractor
from nncov.config.study_options import TrainOptions
from nncov.data.batch import Batch
from nncov.data.items import Arity
from nncov.data.suite import open_suite
from nncov.errors import NncovError, ResultWarning, UsageError, option, suggest_choice
from nncov.io.checkpoint import Checkpoint
from nncov.io.storage import check_replaceable
from nncov.models.loader import ModelLike
from nncov.models.module_state import eval_mode
from nncov.models.weights import split_weights_name, write_weights
from nncov.models.wrappers import fingerprint
from nncov.models.zoo import unset_parameters
from nncov.results import Assumption
from nncov.runs.origin import Origin
from nncov.training.loop import Schedule, open_checkpoint, optimise
from nncov.training.objectives import create_objective
from nncov.training.results import TrainingResult
from nncov.training.training_set import AUGMENTATIONS, data_fingerprint

BATCH_SIZE = 64
LEARNING_RATE = 5e-3
FINE_TUNING_LEARNING_RATE = 3e-4
# Fine-tuning that costs more accuracy than this is warned of.
MAX_ACCURACY_DROP = 0.01
MAX_EPOCHS = 100_000

_PRETRAINED_PREFIXES = ("timm:", "torchvision:", "hf:")


def train_model(options: TrainOptions) -> TrainingResult:
    """Do the work of `nncov.train`."""
    _check_options(options)
    augmentations = options.augment or []
    attack = _create_attack(options)
    checkpoint = open_checkpoint(options.out, options.resume)
    extractor = ActivationExtractor(_fit_zoo_spec_to_data(options), options, init_seed=options.seed)
    runner = extractor.runner
    reader = extractor.reader
    start = time.perf_counter()

    reader.arity = Arity()  # A generator takes a class as its second input, but learns from (images, labels).
    train_suites = [reader.open(options.train, "train")]
    if options.extra is not None:
        train_suites.append(reader.open_other(options.extra))
    test_suite = None if options.test is None else reader.open(options.test)
    objective = create_objective(extractor, train_suites, test_suite, augmentations, attack)
    is_pretrained = _names_trained_weights(options)
    is_fine_tuning = is_pretrained or objective.looks_trained()
    if is_fine_tuning and not is_pretrained and options.learning_rate is None:
        message = f"The model is trained already, so it was fine-tuned at a rate of {FINE_TUNING_LEARNING_RATE:g}."
        runner.assumptions.append(Assumption("learning-rate", message, "learning_rate"))
    default_rate = FINE_TUNING_LEARNING_RATE if is_fine_tuning else LEARNING_RATE
    schedule = Schedule(
        inputs=len(objective.training_set),
        epochs=options.epochs,
        batch_size=options.batch_size or BATCH_SIZE,
        peak_learning_rate=options.learning_rate or default_rate,
        seed=options.seed,
    )

    saved_state = checkpoint.load()
    _identify_training(checkpoint, extractor, objective.training_set, schedule, augmentations, attack)
    accuracy_before = objective.accuracy() if is_fine_tuning else None
    with eval_mode(objective.module, runner.device, options.seed, learning=True):
        losses = optimise(objective, schedule, checkpoint, saved_state, partial(extractor.report_progress, "Training"))
    if options.out is not None:
        write_weights(runner.module, options.out)
        checkpoint.remove()

    accuracy = objective.accuracy()
    warnings = [warning for warning in extractor.warnings() if warning.code != "model-untrained"]
    if accuracy is not None and accuracy_before is not None and accuracy_before - accuracy > MAX_ACCURACY_DROP:
        message = (
            f"Training lowered the accuracy from {accuracy_before:.1%} to {accuracy:.1%}, and changed the model in "
            f"place. Start again from its earlier weights, with a lower {option('learning_rate')}."
        )
        warnings.append(ResultWarning("accuracy-fell", message))
    return TrainingResult(
        model=replace(runner.model, warnings=()),
        inputs=schedule.inputs,
        epochs=options.epochs,
        accuracy=accuracy,
        accuracy_on="train" if test_suite is None else "test",
        losses=tuple(losses),
        seconds=time.perf_counter() - start,
        assumptions=tuple(extractor.assumptions()),
        warnings=tuple(warnings),
    )


def _check_options(options: TrainOptions) -> None:
    """Refuse wrong values, and an output that would replace other work, before any data is read."""
    if not 1 <= options.epochs <= MAX_EPOCHS:
        raise UsageError(f"{option('epochs')} must be from 1 to {MAX_EPOCHS:,}, not {options.epochs}.")
    if options.learning_rate is not None and not 0 < options.learning_rate < math.inf:
        raise UsageError(f"{option('learning_rate')} must be above 0 and finite, not {options.learning_rate}.")
    for name in options.augment or ():
        if name not in AUGMENTATIONS:
            raise UsageError(f"Unknown augmentation '{name}'. {suggest_choice(name, AUGMENTATIONS)}")
    if options.out is not None:
        if (
            options.weights is not None
            and split_weights_name(options.weights)[0].resolve() == Path(options.out).resolve()
        ):
            raise NncovError(
                f"{options.out} holds the weights to start from, and is kept. Choose another path for {option('out')}."
            )
        check_replaceable(options.out, "weights")


def _create_attack(options: TrainOptions) -> Attack | None:
    if options.adversarial is None:
        return None
    attacks = create_attacks(options.adversarial, bounds=options.bounds)
    if len(attacks) > 1:
        raise UsageError(f"{option('adversarial')} needs one attack with one budget, such as pgd:eps=8/255,steps=7.")
    return attacks[0]


def _names_trained_weights(options: TrainOptions) -> bool:
    is_hub_model = isinstance(options.model, str) and options.model.startswith(_PRETRAINED_PREFIXES)
    return is_hub_model or options.weights is not None


def _identify_training(
    checkpoint: Checkpoint,
    extractor: ActivationExtractor,
    training_set: Batch,
    schedule: Schedule,
    augmentations: Sequence[str],
    attack: Attack | None,
) -> None:
    """Tell the checkpoint all that decides the result, so that it refuses to resume other training."""
    origin = Origin.of(extractor)
    with checkpoint.report_damage():
        differences = origin.checkpoint_differences(checkpoint.stored_settings)
    # The keys are a stored format.
    settings = {
        "inputs": schedule.inputs,
        "epochs": schedule.epochs,
        "batch_size": schedule.batch_size,
        "learning_rate": schedule.peak_learning_rate,
        "seed": schedule.seed,
        **origin.checkpoint_settings(),
        "augment": augmentations,
        "attack": None if attack is None else attack.label,
        "data": data_fingerprint(training_set),
        "weights": fingerprint(extractor.runner.module),
    }
    nouns = {"inputs": "the training data", "data": "the training data", "weights": "the weights to start from"}
    checkpoint.identify(
        settings, ignore=["encoder"], nouns=nouns, option_names={"attack": "adversarial"}, other_differences=differences
    )


def _fit_zoo_spec_to_data(options: TrainOptions) -> ModelLike:
    """Add the data's channels and classes to the name of an untrained zoo network that leaves them open.

    Any other model is returned as it is, and so is one whose data can be read only once.
    """
    spec: ModelLike = options.model
    if not isinstance(spec, str) or not spec.startswith("zoo:"):
        return spec
    if options.weights or isinstance(options.train, Iterator):
        return spec
    open_names = unset_parameters(spec.removeprefix("zoo:")) & {"channels", "classes"}
    if not open_names:
        return spec
    sizes = _count_channels_and_classes(options)
    params = ",".join(f"{name}={sizes[name]}" for name in sorted(open_names) if sizes[name])
    has_params = spec.count(":") > 1
    return f"{spec},{params}" if has_params else f"{spec}:{params}"


def _count_channels_and_classes(options: TrainOptions) -> dict[str, int]:
    """Read through the training data. The number of channels is 0 if there are no inputs."""
    reader = ActivationExtractor(options.model, options).reader
    # Only the channels and the labels matter, so the images are shrunk to save time.
    read_options = replace(
        reader.read_options("train"), arity=Arity(), channels=None, resize=lambda image: image.resize((8, 8))
    )
    channels = 0
    classes = 2
    for chunk in open_suite(options.train, read_options, options.train_labels).batches(None):
        shape: tuple[int, ...] = getattr(chunk.inputs, "shape", ())
        channels = min(shape[1], shape[3]) if len(shape) == 4 else 1
        if chunk.labels is not None:
            classes = max(classes, int(chunk.labels.max()) + 1)
    return {"channels": channels, "classes": classes}
