"""Image conditions to plant in a test set, so that a diagnosis can be scored against a known answer.

Each condition takes images of shape (inputs, height, width, 3) with values in [0, 1], and a random generator.
"""

import io

import numpy as np
from PIL import Image
from scipy import ndimage


def blur(images, rng):
    return ndimage.gaussian_filter(images, (0, 0.9, 0.9, 0))


def darken(images, rng):
    return images * 0.25


def add_noise(images, rng):
    return images + rng.normal(0, 0.06, images.shape)


def compress(images, rng):
    decoded = []
    for image in to_bytes(images):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=45)
        decoded.append(np.asarray(Image.open(file)))
    return np.stack(decoded) / 255


def lower_contrast(images, rng):
    mean = images.mean(axis=(1, 2, 3), keepdims=True)
    return mean + 0.3 * (images - mean)


def tint(images, rng):
    return images * np.array([1.2, 0.9, 0.6])


def tint_strongly(images, rng):
    return images * np.array([1.0, 0.6, 0.3])


def turn(images, rng):
    return np.rot90(images, axes=(1, 2))


def occlude(images, rng):
    side = round(0.44 * images.shape[1])
    occluded = images.copy()
    for image in occluded:
        top = rng.integers(image.shape[0] - side + 1)
        left = rng.integers(image.shape[1] - side + 1)
        image[top : top + side, left : left + side] = 0
    return occluded


def pixelate(images, rng):
    return images[:, ::2, ::2].repeat(2, axis=1).repeat(2, axis=2)


def blur_motion(images, rng):
    return ndimage.uniform_filter1d(images, 5, axis=2)


def overexpose(images, rng):
    return images + 0.45


def posterise(images, rng):
    return np.round(images * 4) / 4


def remove_colour(images, rng):
    return images.mean(axis=3, keepdims=True).repeat(3, axis=3)


def add_stripes(images, rng):
    striped = images.copy()
    striped[:, ::4] *= 0.75
    return striped


# The method's settings were chosen on the first group alone. The others show how well they carry over.
TUNED = {"blur": blur, "jpeg": compress, "tint": tint, "occlusion": occlude}
HELD_OUT = {"dark": darken, "noise": add_noise, "contrast": lower_contrast, "quarter turn": turn}
EXTRA = {
    "pixelated": pixelate,
    "motion blur": blur_motion,
    "overexposed": overexpose,
    "posterised": posterise,
    "grey": remove_colour,
    "stripes": add_stripes,
    "strong tint": tint_strongly,
}
CONDITIONS = TUNED | HELD_OUT | EXTRA


def to_bytes(images):
    return np.round(np.clip(images, 0, 1) * 255).astype(np.uint8)


def apply_condition(name: str, images: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return copies of the uint8 `images` under the condition called `name`."""
    return to_bytes(CONDITIONS[name](images / 255, np.random.default_rng(seed)))
