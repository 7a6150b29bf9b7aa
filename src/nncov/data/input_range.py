"""The values that an input can take. Searchers only propose; this clips and rounds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nncov.errors import NncovError

LEVELS = 255
# Of the range. Undoing a normalisation leaves errors such as -3e-8.
ROUNDING = 1e-5


@dataclass(frozen=True)
class InputRange:
    """Input units are those of the data, except that 8-bit values are divided by 255."""

    dtype: torch.dtype
    low: float
    high: float
    step: float | None
    """Valid values are whole steps apart, from `origin`. None if they are continuous."""
    origin: float = 0.0

    @classmethod
    def of(cls, x: Tensor, bounds: tuple[float, float] | None) -> "InputRange":
        low, high = bounds or (0.0, 1.0)
        if x.dtype == torch.uint8:
            return cls(x.dtype, max(low, 0.0), min(high, 1.0), 1 / LEVELS)
        if not x.is_floating_point():
            return cls(x.dtype, low, high, 1.0)
        # Pictures that a loader has turned into floats are still 8-bit.
        parts = ((part.double() - low) * (LEVELS / (high - low)) for part in x.split(64))
        pictures = x.ndim > 2 and all(((levels - levels.round()).abs() < 1e-3).all() for levels in parts)
        return cls(x.dtype, low, high, (high - low) / LEVELS if pictures else None, low)

    @property
    def span(self) -> float:
        return self.high - self.low

    def check(self, x: Tensor, name: str) -> None:
        if x.is_floating_point() and not x.isfinite().all():
            raise NncovError(f"{name} holds NaN or infinity. Remove those inputs.")
        least, most = self.units(torch.stack([x.min(), x.max()])).tolist()
        if least < self.low - ROUNDING * self.span or most > self.high + ROUNDING * self.span:
            raise NncovError(
                f"The values of {name} range from {least:.4g} to {most:.4g}, outside the bounds {self.low:g} to "
                f"{self.high:g}. If they are normalised already, give the raw data with --mean and --std; "
                "or declare the valid range with --bounds=LO,HI."
            )

    @staticmethod
    def units(x: Tensor) -> Tensor:
        return x / LEVELS if x.dtype == torch.uint8 else x.to(torch.promote_types(x.dtype, torch.float32))

    def stored(self, units: Tensor) -> Tensor:
        """The nearest valid input, in the type of the data."""
        values = units.nan_to_num(self.low).clamp_(self.low, self.high)
        if self.dtype == torch.uint8:
            return values.mul_(LEVELS).round_().to(self.dtype)
        if self.step is not None:
            values = ((values - self.origin) / self.step).round_() * self.step + self.origin
        return values.clamp_(self.low, self.high).to(self.dtype)
