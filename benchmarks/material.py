"""The public data and weights that the benchmarks run on."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import nncov

DATA = Path(os.environ.get("NNCOV_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def data_path(name: str) -> Path:
    if not (DATA / name).exists():
        sys.exit(f"{DATA / name} is missing. Set NNCOV_DATA to the data folder that docs/performance.md describes.")
    return DATA / name


def cifar(name: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(data_path(f"cifar10/{name}.npz")) as arrays:
        return arrays["x"], arrays["y"]


def resnet20():
    weights = data_path("weights/cifar10-resnet20.safetensors")
    return nncov.load_model("zoo:cifar-resnet20", weights=weights, mean=MEAN, std=STD)


def traces(model, images: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """The inputs of the last layer, and the predicted classes."""
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) for values in (model.mean, model.std))
    module, found = model.module.eval(), []
    with torch.no_grad(), module.linear.register_forward_pre_hook(lambda _, args: found.append(args[0])):
        batches = torch.from_numpy(images).permute(0, 3, 1, 2).split(100)
        classes = [module((x / 255 - mean) / std).argmax(1) for x in batches]
    return torch.cat(found), torch.cat(classes)


def photos(spec: str):
    """A hub model, and the photos decoded and cropped for it, with their labels."""
    model = nncov.load_model(spec)
    files = sorted(data_path("imagenet-sample").glob("*/*.jpg"))
    x = np.stack([np.asarray(model.resize(Image.open(file).convert("RGB"))) for file in files])
    return model, x, np.array([model.classes.index(file.parent.name) for file in files])
