"""Says what training minimises: a classifier's cross-entropy, perhaps under attack, or a generator's loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nncov.adversarial.attacks.base import Attack, AttackGoal
from nncov.adversarial.gradients import SAMPLE_SIZE, compute_logits, logits_of_records, set_up_gradients, to_input_units
from nncov.adversarial.norms import project_to_valid
from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.data.input_range import InputRange
from nncov.data.suite import Suite
from nncov.errors import NncovError, UsageError, format_count, format_list, option
from nncov.models.zoo.generator import Autoencoder, Generator
from nncov.tasks.classification import Classification
from nncov.training.training_set import (
    augment_images,
    convert_for_classifier,
    convert_for_generator,
    labels_of,
    read_labelled_inputs,
)

# An attack reaches its full strength after this share of the training.
# Against the full budget from the start, a small network often learns nothing at all.
_ATTACK_WARM_UP_SHARE = 0.3
# These bound the memory that scoring takes. Texts may be long.
_MAX_SCORING_BATCH = 256
_MAX_SCORING_BATCH_OF_TEXTS = 32
# This many inputs show whether a model has been trained.
_TRAINED_SAMPLE = 256
# A trained model's median loss is below this share of the loss of guessing.
_TRAINED_LOSS_SHARE = 0.5


class Objective(ABC):
    """An objective is a module to optimise, the data that it learns from, and the loss on a batch of that data."""

    module: nn.Module
    training_set: Batch

    @abstractmethod
    def loss(self, rows: Tensor, seed: int, progress: float) -> Tensor:
        """Return the loss on these rows of the training set. `progress` is the share of the training that is done."""

    def accuracy(self) -> float | None:
        """Return the model's accuracy with its current weights, or None if it has no such thing."""
        return None

    def looks_trained(self) -> bool:
        """Return whether the model has learnt something of its training data already."""
        return False


def create_objective(
    extractor: ActivationExtractor,
    train_suites: Sequence[Suite],
    test_suite: Suite | None,
    augmentations: Sequence[str],
    attack: Attack | None,
) -> Objective:
    """Read the data, and return the objective that suits the model."""
    module = extractor.runner.module
    if extractor.runner.dtype.itemsize < 4:
        raise NncovError(f"Training needs float32 weights, not {extractor.runner.dtype}. Call .float() on the model.")
    if not isinstance(module, Generator):
        return ClassifierObjective(extractor, train_suites, test_suite, augmentations, attack)
    if attack is not None or test_suite is not None:
        raise UsageError(
            "A generator has no accuracy and cannot be attacked. "
            f"Leave out {option('test')} and {option('adversarial')}."
        )
    return GeneratorObjective(extractor, module, train_suites, augmentations)


class ClassifierObjective(Objective):
    """This is the cross-entropy of a classifier. With an attack, it is taken on the attack's examples."""

    def __init__(
        self,
        extractor: ActivationExtractor,
        train_suites: Sequence[Suite],
        test_suite: Suite | None,
        augmentations: Sequence[str],
        attack: Attack | None,
    ) -> None:
        runner = extractor.runner
        self.module = runner.module
        self._extractor = extractor
        self._augmentations = augmentations
        self._attack = attack
        with extractor.running():
            first_suite, first = train_suites[0].peek()
            name = format_list(first_suite.names)
            if first is None or not (isinstance(first.inputs, Tensor) or first.records is not None):
                raise NncovError(f"Training needs one array, texts or a table, and {name} holds none of these.")
            self._setup = set_up_gradients(extractor, runner.resize_to_model(first.take(slice(SAMPLE_SIZE))))
            task = extractor.task
            if not isinstance(task, Classification) or task.classes is None:
                raise NncovError(
                    f"Training is for classifiers, and {runner.model.name} has no classes. "
                    f"If its output is class scores, say so with {option('task', 'classification')}."
                )
            self._task = task
            if augmentations and self._setup.channel_axis is None:
                raise NncovError(f"{option('augment')} is for images, and {name} holds none. Leave it out.")
            convert = partial(convert_for_classifier, runner)
            self.training_set = read_labelled_inputs(extractor, [first_suite, *train_suites[1:]], task.classes, convert)
            self._scoring_set = self.training_set
            if test_suite is not None:
                self._scoring_set = read_labelled_inputs(extractor, [test_suite], task.classes, convert)
        if attack is not None:
            self._attack_range = self._find_attack_range()

    def loss(self, rows: Tensor, seed: int, progress: float) -> Tensor:
        runner = self._extractor.runner
        batch = self.training_set.take(rows.tolist())
        labels = labels_of(batch).to(runner.device)
        if self._augmentations or self._attack is not None:
            x = augment_images(to_input_units(runner, batch.inputs), self._augmentations)
            if self._attack is not None:
                goal = AttackGoal(self._task, labels, None, self._attack_range, rows.to(x.device), seed)
                strength = min(1.0, progress / _ATTACK_WARM_UP_SHARE)
                x = x.lerp(self._run_attack(self._attack, x, goal), strength)
            batch = replace(batch, inputs=x)
        if not self.module.training:
            self.module.train()
        return F.cross_entropy(self._logits(batch), labels)

    def accuracy(self) -> float | None:
        predictions = torch.cat([self._task.predict(logits) for logits in self._score(self._scoring_set)])
        return self._task.metrics(predictions, labels_of(self._scoring_set))["accuracy"]

    def looks_trained(self) -> bool:
        """Return whether the model beats the commonest class, and with a confidence that random weights lack."""
        # The indices start again with the extra data, which is left out because it holds the model's failures.
        restarts = (self.training_set.indices.diff() <= 0).nonzero()
        count = int(restarts[0]) + 1 if len(restarts) else len(self.training_set)
        sample = self.training_set.take(list(range(0, count, math.ceil(count / _TRAINED_SAMPLE))))
        labels = labels_of(sample)
        logits = torch.cat(list(self._score(sample)))
        correct = len(labels) - int(self._task.failed(self._task.predict(logits), labels).sum())
        median_loss = float(F.cross_entropy(logits, labels, reduction="none").median())
        loss_by_chance = math.log(logits.shape[1])
        return correct > int(labels.bincount().max()) and median_loss < _TRAINED_LOSS_SHARE * loss_by_chance

    def _score(self, data: Batch) -> Iterator[Tensor]:
        """Yield the logits of each batch of the data on the CPU, as the model gives them in evaluation mode."""
        max_batch = _MAX_SCORING_BATCH if data.records is None else _MAX_SCORING_BATCH_OF_TEXTS
        with self._extractor.runner.running():
            for batch in data.split(min(self._setup.batch_size, max_batch)):
                yield self._logits(batch).cpu()

    def _logits(self, batch: Batch) -> Tensor:
        if batch.records is not None:
            return logits_of_records(self._extractor, batch, self._setup.final_activation)
        return self._setup.logits_of(to_input_units(self._extractor.runner, batch.inputs))

    def _find_attack_range(self) -> InputRange:
        """Return the values that the attack's examples may take. They are never stored, so they are not rounded."""
        if self.training_set.records is not None:
            raise UsageError(f"{option('adversarial')} needs inputs of real values, and these are texts. Leave it out.")
        input_range = InputRange.of(self.training_set.inputs, self._extractor.options.bounds)
        input_range.check(self.training_set.inputs, "the training data")
        return replace(input_range, step=None)

    def _run_attack(self, attack: Attack, x: Tensor, goal: AttackGoal) -> Tensor:
        """Return the attack's examples. Evaluation mode keeps its passes out of the batch norms' statistics."""
        logits_of = self._setup.logits_of
        batch_size = self._setup.batch_size
        self.module.eval()
        with torch.no_grad():
            goal = attack.choose_targets(goal, compute_logits(logits_of, x, batch_size))
            return project_to_valid(attack.propose(logits_of, x, goal, batch_size), x, goal.input_range, attack.ball)


class GeneratorObjective(Objective):
    """This trains the zoo's generator as the decoder of a variational autoencoder."""

    def __init__(
        self,
        extractor: ActivationExtractor,
        generator: Generator,
        train_suites: Sequence[Suite],
        augmentations: Sequence[str],
    ) -> None:
        self._device = extractor.runner.device
        self._augmentations = augmentations
        self.training_set = read_labelled_inputs(extractor, train_suites, generator.classes, convert_for_generator)
        images = self.training_set.inputs
        if images.ndim != 4 or images.shape[1] != generator.channels:
            raise NncovError(
                f"The generator learns from labelled images of {format_count(generator.channels, 'channel')}, and "
                f"{format_list(train_suites[0].names)} holds other inputs. Check the data."
            )
        InputRange.of(images, None).check(images, "the training data")
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(extractor.options.seed)
            self.module = Autoencoder(generator)

    def loss(self, rows: Tensor, seed: int, progress: float) -> Tensor:
        images = InputRange.to_units(self.training_set.inputs[rows]).float().to(self._device)
        labels = labels_of(self.training_set)[rows].to(self._device)
        loss: Tensor = self.module(augment_images(images, self._augmentations), labels)
        return loss
