"""Measuring keeps an accelerator busy: it waits for no batch, and for no layer."""

import json
import subprocess
import sys

import pytest
from torch.utils import backend_registration

from tests.support import outside


@pytest.fixture(scope="module")
def counts():
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("needs a torch that takes a backend written in Python")
    command = [sys.executable, "-m", "tests.devices.transfers"]
    done = subprocess.run(command, cwd=outside.ROOT, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("kind", ["wait", "upload"])
def test_more_inputs_cost_the_same_however_many_layers_there_are(counts, kind):
    shallow, deep = (counts[f"{layers} 2048 512"][kind] - counts[f"{layers} 1024 512"][kind] for layers in (4, 6))
    assert 0 < shallow == deep


def test_a_batch_takes_three_copies_to_the_device_and_no_wait(counts):
    """The copies are of its inputs, labels and indices. The smaller size adds two batches to each of two sets."""
    many, few = counts["4 1024 256"], counts["4 1024 512"]
    assert many["upload"] - few["upload"] == 3 * 4
    assert many["wait"] == few["wait"]
