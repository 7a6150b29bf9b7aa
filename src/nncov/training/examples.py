"""Labelled data, held in memory so that it can be shuffled."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from nncov.data.suite import Suite
from nncov.errors import NncovError, listed
from nncov.findings.imaging import colours_first
from nncov.findings.scale import Scale
from nncov.findings.subject import Subject

MAX_BYTES = 2**32
AUGMENTATIONS = ("shift", "flip")


@dataclass(frozen=True, eq=False)
class Examples:
    x: Tensor
    """Typed as the data is, with colours first."""
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    @property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for tensor in (self.x, self.y):
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def read_examples(subject: Subject, suites: list[Suite]) -> Examples:
    """Inputs without a label are left out."""
    parts, held = [], 0
    for name, x, y in _batches(subject, suites):
        parts.append((x[y >= 0], y[y >= 0]))
        if x.shape[1:] != parts[0][0].shape[1:]:
            raise NncovError(f"{name} has inputs of shape {tuple(x.shape[1:])}, unlike the rest. Give all one size.")
        if (held := held + x.nbytes) > MAX_BYTES:
            raise NncovError(f"The data takes more than {MAX_BYTES // 2**30} GiB. Use less, with --train-limit.")
    xs = [x for x, _ in parts]
    if len({x.dtype for x in xs}) > 1:
        xs = [Scale.units(x).float() for x in xs]
    if sum(map(len, xs)) < 2:
        raise NncovError(f"There are under two labelled inputs in {listed(suites[0].names)}. Give labelled data.")
    return Examples(torch.cat(xs), torch.cat([y for _, y in parts]))


def augmented(x: Tensor, kinds: list[str]) -> Tensor:
    """Each picture shifted by up to an eighth of its side, or mirrored, by torch's random state."""
    count, _, height, width = x.shape
    if "shift" in kinds:
        reach = min(height, width) // 8
        windows = F.pad(x, (reach,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
        down, right = torch.randint(2 * reach + 1, (2, count))
        x = windows[torch.arange(count), :, down, right]
    return torch.where(torch.rand(count, 1, 1, 1).to(x.device) < 0.5, x.flip(3), x) if "flip" in kinds else x


def _batches(subject: Subject, suites: list[Suite]) -> Iterator[tuple[str, Tensor, Tensor]]:
    instrument, classes = subject.instrument, subject.classes or 0
    for suite in suites:
        name = listed(suite.names)
        for read in suite.batches(None):
            batch = instrument.feeder.at_model_size(read)
            if batch.labels is None or not instrument.labels_hold(suite):
                raise NncovError(f"Training needs class labels, and {name} has none that fit. See --classes.")
            if (largest := int(batch.labels.max())) >= classes:
                raise NncovError(f"{name} has the label {largest}, and the model has {classes} classes, from 0.")
            yield name, colours_first(batch.inputs.detach().cpu(), instrument.feeder.colour_axis(batch)), batch.labels
        instrument.note_warnings(suite)
