"""Mutators make small changes to an input that should not change a model's prediction.

`base.py` has the contract. `geometry.py`, `appearance.py`, `camera.py` and `weather.py` change images, `text.py` and
`text_content.py` texts, `audio.py` clips, and `rows.py` rows of a table. `paper.py` has the image mutators of the NLC
paper.
"""

from nncov.data.mutators.appearance import Blur, Brightness, Contrast, Gamma, Jpeg, Noise, Occlusion, Style
from nncov.data.mutators.base import Mutator
from nncov.data.mutators.camera import (
    ColourCast,
    Defocus,
    LowLight,
    MotionBlur,
    Overexposure,
    Pixelate,
    ShotNoise,
    Vignette,
)
from nncov.data.mutators.geometry import Rotate, Scale, Shear, Shift
from nncov.data.mutators.weather import Fog, Glare, Rain, Shadow, Snow

# Image mutators are applied in the order in which a photograph is made: scene, lens, sensor and file.
_SCENE: list[type[Mutator]] = [Shift, Scale, Rotate, Shear, Style, Occlusion]
_CAMERA: list[type[Mutator]] = [Blur, Contrast, Brightness, Gamma, Noise, Jpeg]
BUILT_IN = {mutator.name: mutator for mutator in _SCENE + _CAMERA}
"""The image mutators that a campaign uses by default."""

CONDITIONS: dict[str, list[type[Mutator]]] = {
    "weather": [Shadow, Fog, Rain, Snow, Glare],
    "camera": [MotionBlur, Defocus, Vignette, ColourCast, LowLight, Overexposure, ShotNoise, Pixelate],
}
"""The groups of image mutators that a sweep adds, and that a campaign uses only if they are named."""

IMAGE_MUTATORS = [*_SCENE, *CONDITIONS["weather"], *CONDITIONS["camera"], *_CAMERA]
