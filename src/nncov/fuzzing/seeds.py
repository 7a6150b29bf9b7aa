"""The seeds, held as the data had them, and seen as pictures."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import xxhash
from torch import Tensor

from nncov.data.batch import Batch, content_hashes
from nncov.data.source import handy_size
from nncov.data.suite import Suite
from nncov.errors import NncovError, listed
from nncov.findings.imaging import colours_back, colours_first
from nncov.findings.scale import Scale
from nncov.models.arrangement import ColourAxis
from nncov.runs.instrument import Instrument
from nncov.tensors import tensors_in

MAX_BYTES = 2**31


@dataclass(frozen=True, eq=False)
class Seeds:
    batch: Batch
    """All of them, as one tensor."""
    scale: Scale
    colour_axis: ColourAxis

    def __len__(self) -> int:
        return len(self.batch)

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.pictures(torch.tensor([0])).shape[2:]
        return height, width

    @property
    def input_bytes(self) -> int:
        return int(self.batch.inputs[0].nbytes)

    @property
    def fingerprint(self) -> str:
        labels = b"" if self.batch.labels is None else self.batch.labels.numpy().tobytes()
        return xxhash.xxh3_128_hexdigest(content_hashes(self.batch).astype("<u8").tobytes() + labels)

    def chunks(self) -> Iterator[Batch]:
        return self.batch.split(handy_size(self.input_bytes))

    def pictures(self, rows: Tensor) -> Tensor:
        return self.as_pictures(self.batch.inputs[rows])

    def as_pictures(self, x: Tensor) -> Tensor:
        """A float copy, (inputs, colours, height, width) in [0, 1]."""
        x = colours_first(x, self.colour_axis)
        return (self.scale.units(x.contiguous()) - self.scale.low).div_(self.scale.span).float().clamp_(0, 1)

    def rounded(self, pictures: Tensor) -> Tensor:
        """To the levels that the seeds have, in place."""
        levels = self.scale.step and self.scale.span / self.scale.step
        return pictures.mul_(levels).round_().div_(levels) if levels else pictures

    def as_inputs(self, pictures: Tensor) -> Tensor:
        """Clipped, rounded, and laid out and typed as the seeds are."""
        x = self.scale.stored((pictures * self.scale.span).add_(self.scale.low))
        return colours_back(x, self.colour_axis).contiguous()

    def like(self, x: Tensor) -> Batch:
        """Other inputs, as a batch that takes the seeds' route to the model."""
        return replace(self.batch, inputs=x, indices=torch.arange(len(x)), labels=None, names=None)


def read_seeds(instrument: Instrument, suite: Suite) -> Seeds:
    name, parts, held = listed(suite.names), [], 0
    for batch in instrument.start(suite):
        x = batch.inputs
        if (axis := instrument.feeder.colour_axis(batch)) is None:
            shapes = " and ".join(str(tuple(tensor.shape[1:])) for tensor in tensors_in(x))
            raise NncovError(
                f"The mutators are for images, and the inputs of {name} have shape {shapes}. "
                "Give one array of (inputs, height, width), with or without colours."
            )
        parts.append(replace(batch, inputs=x.detach().cpu()))
        if (x.shape[1:], x.dtype) != (parts[0].inputs.shape[1:], parts[0].inputs.dtype):
            raise NncovError(f"The seeds in {name} differ in size or type. Fuzz each kind on its own.")
        if (held := held + x.nbytes) > MAX_BYTES:
            raise NncovError(f"The seeds in {name} take more than {MAX_BYTES // 2**30} GiB. Use fewer, with --limit.")
    if not parts:
        raise NncovError(f"There are no seeds in {name}. Give at least one input.")
    instrument.note_warnings(suite)
    whole = replace(
        parts[0],
        inputs=torch.cat([part.inputs for part in parts]),
        indices=torch.cat([part.indices for part in parts]),
        labels=torch.cat([torch.full((len(part),), -1) if part.labels is None else part.labels for part in parts]),
        names=[name for part in parts for name in part.names or ()] if all(part.names for part in parts) else None,
        targets=None,
    )
    if all(part.labels is None for part in parts):
        whole = replace(whole, labels=None)
    scale = Scale.of(whole.inputs, instrument.options.get("bounds"))
    scale.check(whole.inputs, name)
    assert axis is not None
    return Seeds(whole, scale, axis)
