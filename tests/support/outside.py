"""What tests need from outside the project. Its absence skips them, except in CI."""

import json
import os
from pathlib import Path

import pytest

import nncov

ROOT = Path(__file__).resolve().parents[2]
DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def absent(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        absent(f"needs ../shared/{name}")
    return path


def reference_values():
    return json.loads(shared("reference/resnet20-cifar10.json").read_text())


def hub_model(spec):
    try:
        return nncov.load_model(spec)
    except nncov.NncovError as error:
        return absent(f"needs {spec}: {error}")
