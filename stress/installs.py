"""python -m stress.installs builds nncov and runs its demo from clean environments outside the checkout.

Each takes several GB while it exists. `lowest` needs uv, and a Python 3.10 that uv can find or that --python names.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = "cluster,onnx,parquet,text,vision"
TOOLS = ("pytest>=8", "hypothesis>=6.100", "playwright>=1.45", "onnxscript>=0.2", "skl2onnx>=1.18")
# These need no more of the dev extra than those tools.
SAMPLE = [
    *("tests/data", "tests/cli", "tests/capture", "tests/selection", "tests/training", "tests/test_faults.py"),
    *("tests/runs/test_files.py", "tests/runs/test_combine.py", "tests/criteria/test_contract.py"),
    *("tests/fuzzing/test_campaigns.py", "tests/models/test_loading.py", "tests/models/test_text.py"),
    *("tests/test_cluster.py", "tests/studies/test_correlate.py", "tests/studies/test_statistics.py"),
    "tests/models/test_deployed.py",
]
# The dynamo exporter of torch 2.6 gives layers other names, and that of onnxscript 0.2 fails with protobuf 7.
PICKED = "not dynamo"


def run(*words: str | Path, cwd: Path = ROOT) -> str:
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(words, cwd=cwd, env=clean, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        sys.exit(f"{done.stdout[-20_000:]}\nFailed: {' '.join(map(str, words))}")
    return done.stdout


def build(folder: Path) -> Path:
    """The wheel, which is built from the sdist. Both must hold the files that git tracks, and no others."""
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    tracked = set(run("git", "ls-files").splitlines())
    with zipfile.ZipFile(wheel) as archive, tarfile.open(sdist) as sources:
        in_wheel = {f"src/{name}" for name in archive.namelist() if ".dist-info/" not in name}
        in_sdist = {name.partition("/")[2] for name in sources.getnames()} - {"PKG-INFO"}
    package = {name for name in tracked if name.startswith("src/")}
    for file, found, expected in ((wheel, in_wheel, package), (sdist, in_sdist, tracked)):
        if found != expected:
            sys.exit(f"{file.name} lacks {sorted(expected - found)}, and should not hold {sorted(found - expected)}.")
        print(f"{file.name}: {len(found)} files, {file.stat().st_size // 1000:,} kB", flush=True)
    return wheel


def check_demo(place: Path, what: str) -> None:
    run(place / "venv/bin/nncov", "--help", cwd=place)
    run(place / "venv/bin/nncov", "measure", "--help", cwd=place)
    said = run(place / "venv/bin/nncov", "demo", cwd=place)
    if "Warning" in said or not (place / "nncov-demo/findings/report.html").is_file():
        sys.exit(f"{said}\nFailed: the demo from {what} warns, or leaves no report.")
    print(f"The demo runs from {what}.", flush=True)


def with_pip(place: Path, requirement: str | Path, what: str) -> None:
    run(sys.executable, "-m", "venv", place / "venv")
    run(place / "venv/bin/python", "-m", "pip", "install", "--no-compile", requirement, cwd=place)
    check_demo(place, what)


def lowest(place: Path, wheel: Path, python: str) -> None:
    run("uv", "venv", "--python", python, place / "venv")
    interpreter = place / "venv/bin/python"
    install = ["uv", "pip", "install", "--python", interpreter]
    bounds = [*install, "--resolution", "lowest-direct", "--requirement", ROOT / "pyproject.toml"]
    run(*bounds)
    run(*install, "--no-deps", wheel)
    check_demo(place, f"the lower bounds, on {run(interpreter, '--version').strip()}")
    run(*bounds, *(f"--extra={extra}" for extra in EXTRAS.split(",")), *TOOLS)
    print(*run("uv", "pip", "freeze", "--quiet", "--python", interpreter).split(), flush=True)
    tested = run(interpreter, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", PICKED, *SAMPLE)
    print(tested.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CHECK", help="wheel, git or lowest; by default all")
    parser.add_argument("--python", default="3.10", help="the interpreter for the lower bounds")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        wheel, place = build(Path(scratch, "dist")), Path(scratch, "place")
        commit = run("git", "rev-parse", "HEAD").strip()
        checks = {
            "wheel": lambda: with_pip(place, wheel, "the wheel"),
            "git": lambda: with_pip(place, f"git+{ROOT.as_uri()}@{commit}", "a git URL"),
            "lowest": lambda: lowest(place, wheel, given.python),
        }
        for name in given.names or checks:
            place.mkdir()
            checks[name]()
            shutil.rmtree(place)


if __name__ == "__main__":
    main()
