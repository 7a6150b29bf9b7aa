"""Runs in which every name that a user controls is markup of some kind."""

from collections import OrderedDict

from PIL import Image
from torch import nn

import nncov

HOSTILE = "=1+1|<u>*a*`b`[c](d)<img src=x onerror=alert(1)>\"'&amp;]]>{{7}}"


def hostile_model(favourite=0):
    layers = OrderedDict([(HOSTILE, nn.Conv2d(3, 2, 4)), ("flat", nn.Flatten()), ("</script>\x1b", nn.Linear(2, 2))])
    model = nn.Sequential(layers)
    model[2].bias.data[favourite] = 50
    return model


def hostile_folder(root):
    (folder := root / HOSTILE).mkdir(exist_ok=True)
    for number in range(3):
        Image.new("RGB", (4, 4), (80 * number, 0, 0)).save(folder / f"{HOSTILE}{number}.png")
    (folder / "labels.csv").write_text(
        "".join(f'"{HOSTILE.replace(chr(34), chr(34) * 2)}{n}.png",0\n' for n in range(3))
    )
    return folder


def hostile_runs(root):
    """The first model gets every input right, and the second none."""
    folder = hostile_folder(root)
    return [nncov.measure(hostile_model(favourite), folder, classes=[HOSTILE, "@cmd"]) for favourite in (0, 1)]
