import pytest
import torch

import nncov
from nncov.models.weights import write_weights
from nncov.models.zoo import ZOO

# Weighted layers. Residual networks have a projection in three or four shortcuts, and each inception block six.
LAYERS = {"lenet1": 3, "lenet4": 4, "lenet5": 5, "mobilenetv2": 53}
LAYERS |= {f"vgg{depth}": depth for depth in (11, 13, 16, 19)} | {f"cifar-resnet{d}": d for d in (20, 32, 44, 56)}
LAYERS |= {f"resnet{depth}": depth + 3 + (depth >= 50) for depth in (18, 34, 50, 101)}
LAYERS |= {f"googlenet{depth}": 4 + 6 * (depth - 4) // 2 for depth in (12, 16, 22)}


@pytest.mark.parametrize("name", [name for name in ZOO if name in LAYERS])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)])
def test_every_network_runs_narrow_and_is_rebuilt_from_its_weights(name, shape, tmp_path):
    model, x = nncov.load_model(f"zoo:{name}:width=4,channels={shape[0]},classes=7"), torch.rand(3, *shape)
    found = nncov.layers(model, x)
    assert (len(found.measured), found.measured[0].neurons, found.measured[-1].neurons) == (LAYERS[name], 4, 7)
    write_weights(model.module, tmp_path / "weights")
    again = nncov.load_model(f"zoo:{name}", weights=tmp_path / "weights")
    assert torch.equal(again.module.eval()(x), model.module.eval()(x))


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50", "resnet101", "mobilenetv2"])
def test_sizes_against_torchvision(name):
    import torchvision

    with torch.device("meta"):
        ours, theirs = (
            ZOO[name][0](*ZOO[name][1]),
            torchvision.models.get_model(name.replace("v2", "_v2"), num_classes=10),
        )
    stem = 64 * 3 * (7 * 7 - 3 * 3) * name.startswith("resnet")
    assert sum(p.numel() for p in ours.parameters()) + stem == sum(p.numel() for p in theirs.parameters())


def test_lenet5_has_its_published_size_and_bad_parameters_are_named():
    assert sum(p.numel() for p in nncov.load_model("zoo:lenet5").module.parameters()) == 61_706
    for spec, message in {"vgg11:widht=3": "Did you mean 'width'", "vgg11:width=99999": "from 1 to 512"}.items():
        with pytest.raises(nncov.UsageError, match=message):
            nncov.load_model(f"zoo:{spec}")
