"""The range of an input is the set of values that it can take. Proposed inputs are clipped and rounded to it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nncov.errors import NncovError, option

LEVELS = 255
# This share of the range is tolerated beyond it. Undoing a normalisation leaves errors such as -3e-8.
BOUNDS_TOLERANCE = 1e-5


@dataclass(frozen=True)
class InputRange:
    """This describes the valid inputs, in input units: those of the data, but with 8-bit values divided by 255."""

    dtype: torch.dtype
    low: float
    high: float
    step: float | None
    """Valid values are whole steps apart, from `origin`. None if they are continuous."""
    origin: float = 0.0

    @classmethod
    def of(cls, x: Tensor, bounds: tuple[float, float] | None) -> "InputRange":
        """Work out the range from a sample `x` of the data, and from the user's bounds."""
        low, high = bounds or (0.0, 1.0)
        if x.dtype == torch.uint8:
            return cls(x.dtype, max(low, 0.0), min(high, 1.0), 1 / LEVELS)
        if not x.is_floating_point():
            return cls(x.dtype, low, high, 1.0)
        # Images that a loader has turned into floats are still 8-bit.
        scaled_chunks = ((chunk.double() - low) * (LEVELS / (high - low)) for chunk in x.split(64))
        is_8_bit = x.ndim > 2 and all(((levels - levels.round()).abs() < 1e-3).all() for levels in scaled_chunks)
        return cls(x.dtype, low, high, (high - low) / LEVELS if is_8_bit else None, low)

    @property
    def span(self) -> float:
        return self.high - self.low

    def check(self, x: Tensor, name: str) -> None:
        """Raise an error if `x` has values outside the range."""
        if x.is_floating_point() and not x.isfinite().all():
            raise NncovError(f"{name} holds NaN or infinity. Remove those inputs.")
        least, most = self.to_units(torch.stack([x.min(), x.max()])).tolist()
        if least < self.low - BOUNDS_TOLERANCE * self.span or most > self.high + BOUNDS_TOLERANCE * self.span:
            raise NncovError(
                f"The values of {name} range from {least:.4g} to {most:.4g}, outside the bounds {self.low:g} to "
                f"{self.high:g}. If they are normalised already, give the raw data with "
                f"{option('mean')} and {option('std')}, or declare the valid range with {option('bounds')}."
            )

    @staticmethod
    def to_units(x: Tensor) -> Tensor:
        """Convert values from the type of the data to floats in input units."""
        return x / LEVELS if x.dtype == torch.uint8 else x.to(torch.promote_types(x.dtype, torch.float32))

    def to_valid_input(self, units: Tensor) -> Tensor:
        """Return the nearest valid input to `units`, in the type of the data."""
        values = units.nan_to_num(self.low).clamp_(self.low, self.high)
        if self.dtype == torch.uint8:
            return values.mul_(LEVELS).round_().to(self.dtype)
        if self.step is not None:
            values = ((values - self.origin) / self.step).round_() * self.step + self.origin
        return values.clamp_(self.low, self.high).to(self.dtype)
