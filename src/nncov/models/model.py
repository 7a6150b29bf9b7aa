"""Describes a loaded model: its module, and what it needs of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from PIL import Image
from torch import Tensor, nn

from nncov.data.classes import Classes
from nncov.models.audio_processor import AudioProcessor
from nncov.models.encoders import Encoder, NumericEncoder
from nncov.results import Assumption

Resize = Callable[[Image.Image], Image.Image]


class Processor(Protocol):
    """Does all of a model's work before and after the forward pass, on images at their own size."""

    def preprocess(self, images: Tensor) -> dict[str, Tensor]:
        """Return the module's keyword arguments for (inputs, channels, height, width) images."""

    def postprocess(self, output: Any, size: tuple[int, int]) -> Any:
        """Return the module's output with its positions in pixels of images of this height and width."""


@dataclass(frozen=True, eq=False)
class Model:
    """Holds a module with its preprocessing, as `load_model` returns it."""

    module: nn.Module
    name: str
    """The specification that it was loaded from, or else the module's class name."""
    mean: tuple[float, ...] | None = None
    """The value that is subtracted from each channel."""
    std: tuple[float, ...] | None = None
    """The value that each channel is then divided by."""
    image_size: tuple[int, int] | None = None
    """The height and width, if the model is made for one size."""
    resize: Resize | None = None
    """Brings an image to `image_size` in the way that the model was trained with."""
    classes: Classes | None = None
    """The class names that came with the model."""
    warnings: tuple[str, ...] = ()
    """What every result of this model has to say, such as that it is untrained."""
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What had to be guessed to load the model."""
    movable: bool = False
    """Whether nncov built the module, so that it may move to the best device. The user's own stays where it is."""
    encoder: Encoder = field(default_factory=NumericEncoder)
    """Turns texts or table rows into the module's inputs."""
    task: str = "auto"
    """The task that the model's own configuration states."""
    fixed_batch: int | None = None
    """The only batch size that the model takes, if it was exported for one."""
    max_batch: int | None = None
    """The largest batch that the model takes, if it was exported with a limit."""
    input_shape: tuple[int | None, ...] | None = None
    """The shape of one input, if an exported graph declares it. A size of None is dynamic."""
    scales_pixels: bool = False
    """Whether an exported graph takes pixels from 0 to 255, and scales them itself."""
    channels: int | None = None
    """The number of image channels, if the model's configuration states it."""
    reverses_channels: bool = False
    """Whether the module takes BGR images, which are then made from the data's RGB."""
    audio: AudioProcessor | None = None
    """Turns clips into the module's inputs, and knows their sampling rate."""
    is_variant: bool = False
    """Whether `name` has parameters that change what the module computes, but not its weights."""
    processor: Processor | None = field(default=None, kw_only=True)
    """Takes the place of `mean` and `std` for a model whose outputs have positions, such as a hub detector."""
