import gc
import shutil
import signal

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import nncov
from nncov.cli.app import main
from tests.support import outside

pytest_plugins = ["pytester"]

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    """Collect garbage seldom, and never among the imported modules. Each full search takes over a second."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell makes its background jobs ignore Ctrl-C, which some tests send."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's folder. Tests must not change it."""
    folder = tmp_path_factory.mktemp("demo")
    nncov.demo(folder)
    return folder


@pytest.fixture(scope="session")
def digits(demo):
    """The demo's model, training data and test data."""
    sets = [np.load(demo / f"{name}.npz") for name in ("train", "full")]
    model = nncov.load_model("zoo:digits-cnn", weights=demo / "weights.safetensors")
    return model, *((arrays["x"], arrays["y"]) for arrays in sets)


@pytest.fixture(scope="session")
def resnet20():
    weights = outside.shared("data/weights/cifar10-resnet20.safetensors")
    return nncov.load_model("zoo:cifar-resnet20", weights=weights, mean=outside.MEAN, std=outside.STD)


@pytest.fixture(scope="session")
def resnet20_profile(resnet20):
    return nncov.fit(resnet20, outside.shared("data/cifar10/train-0.npz"))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs nncov in an empty folder. Gives the exit code, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def model_flags(demo):
    return ["--model", "zoo:digits-cnn", "--weights", demo / "weights.safetensors"]


@pytest.fixture(scope="session")
def full_run(demo, digits, tmp_path_factory):
    """The run file of the demo's complete suite."""
    path = tmp_path_factory.mktemp("full") / "full.nncov"
    nncov.measure(digits[0], demo / "full.npz", profile=demo / "train.profile").save(path)
    return path


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or outside.absent("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser):
    """Opens a page. At the end, no page may have logged anything or asked for anything."""
    problems, pages = [], []

    def open_page(path, width=1200, scheme="light"):
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []
