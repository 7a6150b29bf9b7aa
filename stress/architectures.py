"""python -m stress.architectures checks nncov against plain inference on models of timm, torchvision and transformers.

Each has random weights, is saved to a file, and is loaded by its specification, as a user would load it. Then:

- nncov's predictions and confidences must be those of plain inference, run one input at a time;
- every layer and every non-linearity must have the same values at batch sizes 1 and 5;
- every linear or convolutional module that runs must be measured, with the width that the module itself states.
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import Tensor, nn

import nncov
from tests.support.hub_models import LAYERS, TEXTS, logits_one_by_one, save_text_model
from tests.support.spy import Spy

CLASSES = 4
SMALL_SIDE = 64
# Values may differ between batch sizes by this share of a layer's largest value.
TOLERANCE = 1e-3

# These take any size, and get small images to save time. The others get their own resizing.
TIMM_ANY_SIZE = (
    *("resnet10t", "convnext_atto", "convnextv2_atto", "mobilenetv3_small_050", "efficientnet_cc_b0_4e"),
    *("regnety_002", "ghostnet_050", "edgenext_xx_small", "mobilevit_xxs", "pvt_v2_b0", "mambaout_femto"),
)
TIMM_OWN_SIZE = ("test_vit", "test_byobnet", "test_nfnet", "test_efficientnet_ln")
TORCHVISION = (
    *("resnet18", "densenet121", "googlenet", "squeezenet1_1", "shufflenet_v2_x0_5", "mobilenet_v3_small"),
    *("mnasnet0_5", "efficientnet_b0", "swin_t"),
)
TEXT_CLASSIFIERS = (
    *("bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra", "deberta", "deberta-v2", "mpnet"),
    *("modernbert", "longformer", "convbert", "fnet", "xlnet", "gpt2", "gpt_neox", "opt", "bloom", "falcon"),
    *("llama", "mistral", "mixtral", "qwen2", "gemma2", "bart", "mbart", "t5", "mt5"),
)
_SQUARE = {"size": {"height": 32, "width": 32}}
_CROPPED = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
_VIT = LAYERS | {"image_size": 32, "patch_size": 8}
_SWIN = {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
IMAGE_CLASSIFIERS: dict[str, tuple[dict[str, Any], str, dict[str, Any]]] = {
    "vit": (_VIT, "ViT", _SQUARE),
    "deit": (_VIT, "DeiT", _SQUARE | {"crop_size": {"height": 32, "width": 32}}),
    "swin": (_SWIN, "ViT", _SQUARE),
    "swinv2": (_SWIN, "ViT", _SQUARE),
    "convnext": (
        {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
        "ConvNext",
        {"size": {"shortest_edge": 32}},
    ),
    "resnet": (
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "ConvNext",
        {"size": {"shortest_edge": 32}},
    ),
    "mobilevit": (
        {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2},
        "MobileViT",
        _CROPPED,
    ),
    "efficientnet": ({"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}, "EfficientNet", _SQUARE),
    "clip": ({"vision_config": _VIT, "text_config": LAYERS}, "CLIP", _CROPPED),
    "siglip": ({"vision_config": _VIT, "text_config": LAYERS}, "Siglip", _SQUARE),
}
"""For each model type, the sizes of its configuration, the family of its image processor, and that one's settings."""


@dataclass
class Case:
    """Holds a saved model with its data, and what is needed to run it without nncov."""

    spec: str
    data: Any
    module: nn.Module
    infer: Callable[[], Tensor | None]
    """Runs plain inference one input at a time, and returns the logits if the model is a classifier."""
    options: dict[str, Any] = field(default_factory=dict)


def make_images(height: int, width: int) -> list[Image.Image]:
    """Return five images that differ in their colours as well as in their details."""
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 128, (5, height, width, 3)) + rng.integers(0, 128, (5, 1, 1, 3))
    return [Image.fromarray(pixels) for pixels in noise.astype(np.uint8)]


@torch.no_grad()
def calibrate(module: nn.Module, x: Tensor) -> None:
    """Give the batch norms the statistics of these inputs, without which a random deep network's signal dies out."""
    module.eval()
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.train()
            part.momentum = 1.0
            nn.init.ones_(part.weight)
    module(x)
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.running_var.add_(0.1)  # A channel that barely varies would magnify rounding errors.
    module.eval()


def weights_case(spec: str, module: nn.Module, transform: Any, folder: Path, side: int | None) -> Case:
    """Save a checkpoint for a timm or torchvision model. Without `side`, images get the model's own resizing."""
    images = make_images(side or 170, side or 200)
    x = torch.stack([transform(image) for image in images])
    calibrate(module, x)
    torch.save({"state_dict": module.state_dict(), "args": argparse.Namespace(model=spec)}, folder / "last.pt")
    options = {"weights": folder / "last.pt", "image_size": side}
    return Case(spec, np.stack(images), module, lambda: torch.cat([module(one[None]) for one in x]), options)


def normalisation(mean: Any, std: Any) -> Any:
    """Return the preprocessing of a model without its resizing."""
    transforms = torchvision.transforms
    return transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, std)])


def timm_case(name: str, folder: Path) -> Case:
    module = timm.create_model(name, num_classes=CLASSES)
    config = timm.data.resolve_data_config({}, model=module)
    if name in TIMM_OWN_SIZE:
        return weights_case(f"timm:{name}", module, timm.data.create_transform(**config), folder, None)
    return weights_case(f"timm:{name}", module, normalisation(config["mean"], config["std"]), folder, SMALL_SIDE)


def torchvision_case(name: str, folder: Path) -> Case:
    options = {"aux_logits": False, "transform_input": True, "init_weights": False} if name == "googlenet" else {}
    module = torchvision.models.get_model(name, num_classes=CLASSES, **options)
    preset = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    return weights_case(f"torchvision:{name}", module, normalisation(preset.mean, preset.std), folder, SMALL_SIDE)


def text_case(kind: str, folder: Path) -> Case:
    module, _ = save_text_model(folder, kind, num_labels=CLASSES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)  # Some model types impose their own class.
    return Case(f"hf:{folder}", TEXTS, module, partial(logits_one_by_one, module, tokenizer, TEXTS))


def language_model_case(kind: str, folder: Path) -> Case:
    module, tokenizer = save_text_model(folder, kind, head="AutoModelForCausalLM")

    def infer() -> None:
        logits_one_by_one(module, tokenizer, TEXTS[:1])

    return Case(f"hf:{folder}", TEXTS, module, infer)


def processor_case(module: Any, processor: Any, folder: Path) -> Case:
    images = make_images(50, 70)
    x = processor(images, return_tensors="pt")["pixel_values"]
    calibrate(module, x)
    module.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Case(f"hf:{folder}", np.stack(images), module, lambda: torch.cat([module(one[None]).logits for one in x]))


def image_case(kind: str, folder: Path) -> Case:
    sizes, family, settings = IMAGE_CLASSIFIERS[kind]
    config = transformers.AutoConfig.for_model(kind, num_labels=CLASSES, **sizes)
    module = getattr(transformers, type(config).__name__.replace("Config", "ForImageClassification"))(config)
    return processor_case(module, getattr(transformers, f"{family}ImageProcessor")(**settings), folder)


def timm_wrapper_case(name: str, folder: Path) -> Case:
    pretrained_cfg = timm.get_pretrained_cfg(name).to_dict()
    config = transformers.TimmWrapperConfig(architecture=name, num_labels=CLASSES, pretrained_cfg=pretrained_cfg)
    module = transformers.TimmWrapperForImageClassification(config)
    return processor_case(module, transformers.TimmWrapperImageProcessor(pretrained_cfg), folder)


CASES: dict[str, Callable[[Path], Case]] = {
    **{f"timm:{name}": partial(timm_case, name) for name in TIMM_ANY_SIZE + TIMM_OWN_SIZE},
    **{f"torchvision:{name}": partial(torchvision_case, name) for name in TORCHVISION},
    **{f"hf:{kind}": partial(text_case, kind) for kind in TEXT_CLASSIFIERS},
    **{f"hf:{kind}": partial(image_case, kind) for kind in IMAGE_CLASSIFIERS},
    "hf:mamba": partial(language_model_case, "mamba"),
    "hf:timm_wrapper": partial(timm_wrapper_case, "test_resnet"),
}


@torch.no_grad()
def infer_plainly(case: Case) -> tuple[Tensor | None, dict[str, int]]:
    """Return the logits of plain inference, and the stated width of each linear or convolutional module that ran."""
    widths = {}
    hooks = []
    for name, part in case.module.named_modules():
        width = getattr(part, "out_features", None) or getattr(part, "out_channels", None)
        if isinstance(getattr(part, "weight", None), Tensor) and isinstance(width, int):
            hooks.append(part.register_forward_hook(lambda *_, name=name, width=width: widths.update({name: width})))
    logits = case.infer()
    for hook in hooks:
        hook.remove()
    return logits, widths


def find_problems(case: Case) -> list[str]:
    """Return a phrase for each way in which nncov differs from plain inference, or from itself."""
    logits, widths = infer_plainly(case)
    model = nncov.load_model(case.spec, **case.options)
    problems = []
    for activations in (False, True):
        alone, together = (
            nncov.measure(model, case.data, criteria=[Spy], batch_size=size, activations=activations, device="cpu")
            for size in (1, 5)
        )
        problems += compare_values(alone["spy"].details, together["spy"].details)
        if activations:
            continue
        if logits is not None and not all(predicts(run, logits) for run in (alone, together)):
            problems.append("the predictions are not those of plain inference")
        measured = {name: values.shape[1] for name, values in together["spy"].details.items()}
        constant = {layer.name for layer in together.skipped if layer.code == "constant"}
        for name, width in widths.items():
            if measured.get(name) != width and name not in constant:
                problems.append(f"{name} has {width} neurons, and {measured.get(name, 'none')} are measured")
    return problems


def predicts(run: Any, logits: Tensor) -> bool:
    """Return whether a run has the classes and the confidences of these logits."""
    confidence, predicted = logits.softmax(1).max(1)
    same_classes = run.table.predicted.tolist() == predicted.tolist()
    return same_classes and np.allclose(run.table.scores["confidence"], confidence, atol=1e-4)


def compare_values(alone: dict[str, Tensor], together: dict[str, Tensor]) -> list[str]:
    """Return a phrase for each layer whose values depend on the batch size."""
    if alone.keys() != together.keys():
        return [f"only one batch size has {sorted(alone.keys() ^ together.keys())}"]
    return [
        f"{name} depends on the batch size"
        for name, values in alone.items()
        if values.shape != together[name].shape
        or not (values - together[name]).abs().max() <= TOLERANCE * values.abs().max() + 1e-7
    ]


def check(name: str) -> list[str]:
    """Build one of `CASES` in a temporary folder, and return its problems."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        return find_problems(CASES[name](Path(folder)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="check only the architectures whose names start with one of these")
    names = [name for name in CASES if name.startswith(tuple(parser.parse_args().names) or "")]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failures = 0
    for name in names:
        start = time.monotonic()
        try:
            problems = check(name)
        except Exception:
            problems = [traceback.format_exc(limit=-3)]
        failures += bool(problems)
        print(f"{name:36} {time.monotonic() - start:5.1f} s  {'; '.join(problems[:4]) or 'ok'}", flush=True)
    print(f"{len(names) - failures} of {len(names)} architectures agree with plain inference.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
