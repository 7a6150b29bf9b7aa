"""Tells from the first steps of an exported graph whether it takes pixels from 0 to 255."""

from dataclasses import dataclass

# These cover a division by 255, by 127.5, and by a standard deviation of about 58.
_LEAST_DIVISOR = 20
_GREATEST_DIVISOR = 300
# The mean of a set of 8-bit images lies in this range. MNIST's is 33.
_LEAST_MEAN = 20
_GREATEST_MEAN = 235


@dataclass
class InputScaling:
    """Follows the arithmetic that a graph does on its input, as `gain * x + offset`."""

    gain: float = 1.0
    offset: float = 0.0

    def apply(self, operation: str, constant: float) -> None:
        """Add one step, which is "add", "sub", "mul" or "div" with a constant."""
        if operation == "add":
            self.offset += constant
        elif operation == "sub":
            self.offset -= constant
        elif constant:
            factor = constant if operation == "mul" else 1 / constant
            self.gain *= factor
            self.offset *= factor

    def suits_8_bit_pixels(self) -> bool:
        """Return whether the steps shrink or centre their input as only pixels from 0 to 255 would need."""
        if not self.gain:
            return False
        divides = _LEAST_DIVISOR <= 1 / abs(self.gain) <= _GREATEST_DIVISOR
        centres = _LEAST_MEAN <= -self.offset / self.gain <= _GREATEST_MEAN
        return divides or centres
