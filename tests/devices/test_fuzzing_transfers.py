"""Fuzzing renders its mutants on the accelerator, and waits for no layer."""

import json
import subprocess
import sys

import pytest
from torch.utils import backend_registration

from tests.support import outside


@pytest.fixture(scope="module")
def outcomes():
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("needs a torch that takes a backend written in Python")
    command = [sys.executable, "-m", "tests.devices.fuzzing_transfers"]
    done = subprocess.run(command, cwd=outside.ROOT, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("guide", "waits", "uploads"), [("auto", 9, 19), ("nlc", 12, 20)])
def test_a_round_has_few_waits_and_copies_however_many_layers_there_are(outcomes, guide, waits, uploads):
    shallow, deep = outcomes[guide]
    assert shallow == deep
    assert 0 < deep["wait"] <= waits
    # Each of the twelve mutators sends its parameters to the device, which shows that it runs there.
    assert 12 < deep["upload"] <= uploads


@pytest.mark.parametrize("case", ["own mutator", "paper"])
def test_the_device_finds_the_same_images_as_the_cpu(outcomes, case):
    on_cpu = outcomes["cpu"][case]
    on_device = outcomes["device"][case]
    assert on_cpu["inputs"] and on_device["inputs"] == on_cpu["inputs"]
    assert on_device["mutators"] == on_cpu["mutators"]
    assert on_device["coverage"] == pytest.approx(on_cpu["coverage"])
