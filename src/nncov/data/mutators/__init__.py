"""Mutators make small changes to an input that should not change a model's prediction.

`base.py` has the contract. `geometry.py` and `appearance.py` change images, `text.py` texts, `audio.py` clips,
and `rows.py` rows of a table. `paper.py` has the image mutators of the NLC paper.
"""

from nncov.data.mutators.appearance import Blur, Brightness, Contrast, Gamma, Jpeg, Noise, Occlusion, Style
from nncov.data.mutators.base import Mutator
from nncov.data.mutators.geometry import Rotate, Scale, Shear, Shift

# Image mutators are applied in the order in which a photograph is made: scene, lens, sensor and file.
_SCENE: list[type[Mutator]] = [Shift, Scale, Rotate, Shear, Style, Occlusion]
_CAMERA: list[type[Mutator]] = [Blur, Contrast, Brightness, Gamma, Noise, Jpeg]
BUILT_IN = {mutator.name: mutator for mutator in _SCENE + _CAMERA}
