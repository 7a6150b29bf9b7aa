"""The built-in mutators, in the order in which a chain applies them."""

from nncov.data.mutators.base import Mutator
from nncov.data.mutators.geometry import Rotate, Scale, Shear, Shift
from nncov.data.mutators.texture import Blur, Jpeg, Noise, Occlusion, Style
from nncov.data.mutators.tone import Brightness, Contrast, Gamma

# The scene, then the lens, the sensor and the file.
_ORDER: tuple[type[Mutator], ...] = (
    *(Shift, Scale, Rotate, Shear, Style, Occlusion),
    *(Blur, Contrast, Brightness, Gamma, Noise, Jpeg),
)
BUILT_IN = {kind.name: kind for kind in _ORDER}
