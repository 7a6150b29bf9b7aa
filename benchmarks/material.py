"""The public data and weights that the benchmarks run on."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save

import nncov
from nncov.data.formats.idx import idx_array
from nncov.io.files import write_bytes

DATA = Path(os.environ.get("NNCOV_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
CACHE = Path(os.environ.get("NNCOV_CACHE", Path(__file__).resolve().parents[1] / ".benchmarks"))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def data_path(name: str) -> Path:
    if not (DATA / name).exists():
        sys.exit(f"{DATA / name} is missing. Set NNCOV_DATA as docs/explanation/performance.md describes.")
    return DATA / name


def cifar(name: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(data_path(f"cifar10/{name}.npz")) as arrays:
        return arrays["x"], arrays["y"]


def mnist(name: str) -> tuple[np.ndarray, np.ndarray]:
    x, y = (idx_array(data_path(f"mnist/{name}-{kind}-ubyte.gz")).whole() for kind in ("images-idx3", "labels-idx1"))
    return x.copy(), y.astype(np.int64)


def resnet(depth: int):
    weights = data_path(f"weights/cifar10-resnet{depth}.safetensors")
    return nncov.load_model(f"zoo:cifar-resnet{depth}", weights=weights, mean=MEAN, std=STD)


def resnet20():
    return resnet(20)


def lenet5():
    """Trained on MNIST once, from a fixed seed."""
    weights = CACHE / "lenet5.safetensors"
    if not weights.exists():
        x, y = map(torch.from_numpy, mnist("train"))
        network, generator = nncov.load_model("zoo:lenet5").module, torch.Generator().manual_seed(0)
        optimiser = torch.optim.Adam(network.parameters(), lr=1e-3)
        for _ in range(3):
            for rows in torch.randperm(len(x), generator=generator).split(64):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(network(x[rows, None] / 255), y[rows]).backward()
                optimiser.step()
        write_bytes(weights, save(network.state_dict()))
    return nncov.load_model("zoo:lenet5", weights=weights)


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
