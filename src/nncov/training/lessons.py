"""What is learnt, from which data and by which loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from nncov.adversarial.attacks.base import Attack, AttackGoal, project_to_valid
from nncov.adversarial.classifier import Classifier
from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch, content_hashes
from nncov.data.input_range import InputRange
from nncov.data.suite import Suite
from nncov.errors import NncovError, UsageError
from nncov.models.zoo.generator import Autoencoder, Generator
from nncov.training.examples import augmented, read_examples
from nncov.training.loop import Loss

# Against the full budget from the start, a small network often learns nothing at all.
RAMP = 0.3


@dataclass(frozen=True, eq=False)
class Lesson:
    learner: nn.Module
    examples: Batch
    loss_of: Loss
    accuracy: Callable[[], float | None]

    @property
    def fingerprint(self) -> str:
        assert self.examples.labels is not None
        return xxhash.xxh3_128_hexdigest(
            content_hashes(self.examples).tobytes() + self.examples.labels.numpy().tobytes()
        )


def lesson_for(
    extractor: ActivationExtractor, suites: list[Suite], test: Suite | None, kinds: list[str], attack: Attack | None
) -> Lesson:
    module = extractor.runner.module
    if extractor.runner.dtype.itemsize < 4:
        raise NncovError("Training needs a float32 model. Convert it with .float().")
    if isinstance(module, Generator):
        if attack or test:
            raise UsageError("A generator has no accuracy and cannot be attacked. Drop --test and --adversarial.")
        return _generating(extractor, module, suites, kinds)
    with extractor.running():
        suite, first = suites[0].peek()
        if first is None or not (isinstance(first.inputs, Tensor) or first.records is not None):
            raise NncovError("Training needs inputs that are one array, texts or a table. Check the data.")
        classifier = Classifier(extractor, extractor.runner.resize_to_model(first.take(slice(32))))
        if classifier.classes is None or (kinds and classifier.colour_axis is None):
            raise NncovError("Training is for classifiers, and --augment for pictures. Check the data and the model.")
        examples = read_examples(extractor, [suite, *suites[1:]], classifier.classes)
        scored = examples if test is None else read_examples(extractor, [test], classifier.classes)
    if attack and examples.records is not None:
        raise UsageError("--adversarial needs inputs of real values, and these are texts. Drop it.")

    def logits(batch: Batch) -> Tensor:
        return classifier(classifier.placed(batch.inputs)) if batch.records is None else classifier.answer(batch)

    def accuracy() -> float:
        with classifier.ready():
            parts = scored.split(min(classifier.batch_size, 256 if scored.records is None else 32))
            return sum(int(logits(part).argmax(1).cpu().eq(_labels(part, slice(None))).sum()) for part in parts) / len(
                scored
            )

    harden = _hardening(classifier, examples, attack) if attack else None

    def loss_of(rows: Tensor, seed: int, done: float) -> Tensor:
        batch, labels = examples.take(rows.tolist()), _labels(examples, rows).to(classifier.device)
        if kinds or harden:
            x = augmented(classifier.placed(batch.inputs), kinds)
            batch = replace(batch, inputs=harden(x, labels, rows, seed, done) if harden else x)
        if not module.training:
            module.train()
        return F.cross_entropy(logits(batch), labels)

    return Lesson(module, examples, loss_of, accuracy)


def _hardening(classifier: Classifier, examples: Batch, attack: Attack) -> Callable[..., Tensor]:
    extractor = classifier.extractor
    scale = replace(InputRange.of(examples.inputs, extractor.options.bounds), step=None)
    scale.check(examples.inputs, "the training data")

    def harden(x: Tensor, y: Tensor, rows: Tensor, seed: int, done: float) -> Tensor:
        extractor.runner.module.eval()
        with torch.no_grad():
            goal = attack.aim(AttackGoal(y, None, scale, rows.to(x.device), seed), classifier.logits(x))
            return x.lerp(
                project_to_valid(attack.propose(classifier, x, goal), x, scale, attack.ball), min(1.0, done / RAMP)
            )

    return harden


def _generating(extractor: ActivationExtractor, generator: Generator, suites: list[Suite], kinds: list[str]) -> Lesson:
    examples = read_examples(extractor, suites, generator.classes, through_model=False)
    if examples.inputs.ndim != 4 or examples.inputs.shape[1] != generator.channels:
        raise NncovError(
            f"The generator learns from labelled pictures of {generator.channels} colour(s). Check the data."
        )
    InputRange.of(examples.inputs, None).check(examples.inputs, "the training data")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(extractor.options.seed)
        learner = Autoencoder(generator)

    def loss_of(rows: Tensor, seed: int, done: float) -> Any:
        x = InputRange.to_units(examples.inputs[rows]).float().to(extractor.runner.device)
        return learner(augmented(x, kinds), _labels(examples, rows).to(x.device))

    return Lesson(learner, examples, loss_of, lambda: None)


def _labels(examples: Batch, rows: Tensor | slice) -> Tensor:
    assert examples.labels is not None
    return examples.labels[rows]
