"""Every command that runs a model gives the CPU's numbers on an accelerator with CUDA's or MPS's rules."""

import json
import subprocess
import sys

import pytest
from torch.utils import backend_registration

from tests.devices.jobs import JOBS
from tests.support import outside


@pytest.fixture(scope="module")
def outcomes():
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("needs a torch that takes a backend written in Python")
    command = [sys.executable, "-m", "tests.devices.jobs"]
    done = subprocess.run(command, cwd=outside.ROOT, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("rules", ["cuda", "mps"])
def test_the_device_gives_what_the_cpu_gives(outcomes, rules, name):
    on_cpu = outcomes["cpu"][name]
    on_device = outcomes[rules][name]
    for outcome in (on_cpu, on_device):
        if isinstance(outcome, str):
            pytest.fail(outcome, pytrace=False)
    assert on_cpu
    assert on_device == pytest.approx(on_cpu, rel=1e-3, abs=1e-5, nan_ok=True)
