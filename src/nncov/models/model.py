"""A network together with what it needs of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from PIL import Image
from torch import nn

from nncov.data.classes import Classes
from nncov.models.encoders import Encoder, NumericEncoder

Resize = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True, eq=False)
class Model:
    """What `load_model` returns. Every function that takes a model takes this too."""

    module: nn.Module
    name: str
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    image_size: tuple[int, int] | None = None
    """Height and width, if the model is made for one size."""
    resize: Resize | None = None
    """Brings a picture to `image_size` in the way that the model was trained with."""
    classes: Classes | None = None
    warnings: tuple[str, ...] = ()
    movable: bool = False
    """nncov built the module, so it may run on any device. The user's own stays where it is."""
    encoder: Encoder = field(default_factory=NumericEncoder)
    task: str = "auto"
    fixed_batch: int | None = None
    """The one batch size that it runs at."""
