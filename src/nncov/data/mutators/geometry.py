"""These mutators move an image's content. What comes into view repeats the image's edge."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.data.mutators.base import Mutator, Size, draw_sign
from nncov.data.tensors import upload

Matrix = tuple[float, float, float, float, float, float]
Array = TypeVar("Array", np.ndarray, Tensor)


@dataclass(frozen=True)
class Motion:
    """Says where a geometric step takes an image's content, so that masks and boxes can go with it."""

    inverse: Matrix
    """The 2x3 matrix from a pixel's (x, y, 1), counted from the centre, to where its value comes from."""
    size: Size

    def move_mask(self, mask: Array, fill: Any) -> Array:
        """Move a (..., height, width) mask of any resolution. What comes into view gets the value `fill`."""
        values = np.asarray(mask)
        height, width = values.shape[-2:]
        a, b, right, c, d, down = self.inverse
        x_scale = self.size[1] / width
        y_scale = self.size[0] / height
        x = (np.arange(width) + 0.5 - width / 2) * x_scale
        y = (np.arange(height)[:, None] + 0.5 - height / 2) * y_scale
        columns = np.floor((a * x + b * y + right) / x_scale + width / 2).astype(np.intp)
        rows = np.floor((c * x + d * y + down) / y_scale + height / 2).astype(np.intp)
        moved = values[..., rows.clip(0, height - 1), columns.clip(0, width - 1)]
        moved[..., (rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)] = fill
        return torch.from_numpy(moved) if isinstance(mask, Tensor) else moved

    def move_boxes(self, boxes: Array) -> tuple[Array, Array]:
        """Move (boxes, 4) corners x1, y1, x2, y2 in pixels. Return them cut to the frame, and the share left of each.

        A turned box is replaced by the box around its inscribed ellipse, which fits objects better than the box
        around its corners.
        """
        corners = np.asarray(boxes, np.float64).reshape(-1, 2, 2)
        frame = np.array(self.size[::-1], np.float64)
        inverse = np.reshape(self.inverse, (2, 3))
        forward = np.linalg.inv(inverse[:, :2])
        centres = (corners.mean(1) - frame / 2 - inverse[:, 2]) @ forward.T + frame / 2
        half_sides = np.sqrt(((corners[:, 1] - corners[:, 0]) / 2) ** 2 @ (forward**2).T)
        clipped = np.stack([centres - half_sides, centres + half_sides], 1).clip(0, frame)
        shares = (clipped[:, 1] - clipped[:, 0]).prod(1) / np.maximum((2 * half_sides).prod(1), 1e-12)
        moved = clipped.reshape(-1, 4).astype(np.float32)
        if isinstance(boxes, Tensor):
            return torch.from_numpy(moved), torch.from_numpy(shares)
        return moved, shares


class Affine(Mutator):
    """This base class resamples each image under its own affine map."""

    geometric = True
    takes_device_images = True

    @abstractmethod
    def inverse_matrix(self, strength: float, draws: Sequence[float], size: Size) -> Matrix:
        """Return the 2x3 matrix from a pixel's (x, y, 1), counted from the centre, to where its value comes from."""

    def motion(self, strength: float, draws: Sequence[float], size: Size) -> Motion:
        """Return how one step moves the labels of an image of this size."""
        return Motion(self.inverse_matrix(strength, draws, size), size)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        height, width = images.shape[2:]
        steps = zip(strength.flatten().tolist(), draws.tolist(), strict=True)
        matrices = np.array([self.inverse_matrix(*step, (height, width)) for step in steps], np.float32)
        # The sampler counts each axis from -1 to 1.
        scales = np.array([[1, height / width, 2 / width], [width / height, 1, 2 / height]], np.float32)
        theta = upload(torch.from_numpy(matrices.reshape(-1, 2, 3) * scales), images.device).to(images)
        return F.grid_sample(images, _affine_grid(theta, height, width), padding_mode="border", align_corners=False)


def _affine_grid(theta: Tensor, height: int, width: int) -> Tensor:
    """Do what `F.affine_grid` does without aligned corners, by sums of whole rows. That is five times as fast."""
    x, y = (torch.linspace(-1, 1, size, device=theta.device) * (size - 1) / size for size in (width, height))
    x_weights, y_weights, offsets = theta.repeat(1, width, 1)[:, None].unbind(-1)
    grid = (y_weights * y[:, None]).add_(x_weights * x[:, None].expand(-1, 2).flatten()).add_(offsets)
    return grid.view(-1, height, width, 2)


class Shift(Affine):
    """Shift by whole pixels in any direction, up to the share `most` of the shorter side."""

    name = "shift"

    def __init__(self, most: float = 0.1) -> None:
        self.most = most
        self._check("most", 0, 1)

    def offset(self, strength: float, draws: Sequence[float], size: Size) -> tuple[int, int]:
        """Return how many pixels the content moves to the right and down."""
        distance = strength * int(self.most * min(size))
        angle = 2 * math.pi * draws[0]
        return round(distance * math.cos(angle)), round(distance * math.sin(angle))

    def inverse_matrix(self, strength: float, draws: Sequence[float], size: Size) -> Matrix:
        right, down = self.offset(strength, draws, size)
        return 1, 0, -right, 0, 1, -down

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        right, down = self.offset(strength, draws, size)
        moves = []
        if right:
            moves.append(f"{abs(right)} px {'right' if right > 0 else 'left'}")
        if down:
            moves.append(f"{abs(down)} px {'down' if down > 0 else 'up'}")
        return f"shifted {' and '.join(moves)}" if moves else "shifted 0 px"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a shift"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of {math.hypot(*self.offset(strength, draws, size)):.0f} px or more"


class Scale(Affine):
    """Enlarge or shrink about the centre, by up to the share `most`."""

    name = "scale"

    def __init__(self, most: float = 0.15) -> None:
        self.most = most
        self._check("most", 0, 0.9)

    def factor(self, strength: float, draws: Sequence[float]) -> float:
        """Return the factor by which the content grows."""
        return 1 + draw_sign(draws) * strength * self.most

    def inverse_matrix(self, strength: float, draws: Sequence[float], size: Size) -> Matrix:
        inverse = 1 / self.factor(strength, draws)
        return inverse, 0, 0, 0, inverse, 0

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"scaled to {self.factor(strength, draws):.0%}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a larger scale" if self.factor(1, draws) > 1 else "a smaller scale"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"by {abs(self.factor(strength, draws) - 1):.0%} or more"


class Rotate(Affine):
    """Rotate about the centre, by up to `degrees` either way."""

    name = "rotate"

    def __init__(self, degrees: float = 15.0) -> None:
        self.degrees = degrees
        self._check("degrees", 0, 180)

    def inverse_matrix(self, strength: float, draws: Sequence[float], size: Size) -> Matrix:
        angle = math.radians(draw_sign(draws) * strength * self.degrees)
        return math.cos(angle), math.sin(angle), 0, -math.sin(angle), math.cos(angle), 0

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"rotated {strength * self.degrees:.1f}° {'clockwise' if draw_sign(draws) > 0 else 'anticlockwise'}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "clockwise rotation" if draw_sign(draws) > 0 else "anticlockwise rotation"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"by {strength * self.degrees:.1f}° or more"


class Shear(Affine):
    """Shear horizontally or vertically, by up to `degrees` either way."""

    name = "shear"

    def __init__(self, degrees: float = 10.0) -> None:
        self.degrees = degrees
        self._check("degrees", 0, 60)

    def inverse_matrix(self, strength: float, draws: Sequence[float], size: Size) -> Matrix:
        slope = math.tan(math.radians(draw_sign(draws) * strength * self.degrees))
        return (1, slope, 0, 0, 1, 0) if draws[1] < 0.5 else (1, 0, 0, slope, 1, 0)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        axis = "horizontally" if draws[1] < 0.5 else "vertically"
        return f"sheared {draw_sign(draws) * strength * self.degrees:+.1f}° {axis}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "horizontal shear" if draws[1] < 0.5 else "vertical shear"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"by {strength * self.degrees:.1f}° or more"
