"""Fuzz the parsers with atheris: `python -m stress.parsers`. Corpora and failing inputs are kept in .stress/.

A failure is an error other than NncovError, ten seconds on one input, or a demand for 2 GiB more memory.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import atheris
import xxhash

with atheris.instrument_imports(include=["nncov"], enable_loader_override=False):
    from nncov import NncovError
    from stress.targets import TARGETS

EXTRA_MEMORY_BYTES = 2**31


def fuzz(name: str, seconds: int, scratch: Path) -> None:
    """Fuzz one parser until libFuzzer ends the process, and keep the first input for each line that raises an error."""
    target = TARGETS[name]
    corpus = Path(".stress", name)
    failed_places = set()
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in target.seeds():
        (corpus / xxhash.xxh3_64_hexdigest(seed)).write_bytes(seed)

    def run_input(data: bytes) -> None:
        try:
            target.run(data, scratch)
        except NncovError:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "/nncov/" in frame.filename or frame is frames[1]][-1]
            place = f"{Path(last.filename).name}-{last.lineno}"
            if place not in failed_places:
                failed_places.add(place)
                Path(f"{corpus}-failed-{place}").write_bytes(data)
                print(f"FAILED {name} at {place}: {error!r:.200}", flush=True)

    warnings.simplefilter("ignore")
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + EXTRA_MEMORY_BYTES, mapped + EXTRA_MEMORY_BYTES))
    flags = [f"-max_total_time={seconds}", "-timeout=10", "-max_len=1024", f"-artifact_prefix={corpus}-failed-"]
    atheris.Setup([name, str(corpus), "-verbosity=0", "-print_final_stats=1", "-print_funcs=0", *flags], run_input)
    atheris.Fuzz()


def main() -> int:
    """Fuzz each parser in a process of its own, and return 1 if any failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PARSER", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=120, help="for each")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one kept input, and show its traceback")
    arguments = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.replay:
            TARGETS[arguments.replay.name.partition("-")[0]].run(arguments.replay.read_bytes(), Path(scratch))
            return 0
        for name in arguments.names or TARGETS:
            for earlier in Path(".stress").glob(f"{name}-failed-*"):
                earlier.replace(Path(".stress", name, earlier.name))  # So that it is tried again.
            process = multiprocessing.get_context("fork").Process(
                target=fuzz, args=(name, arguments.seconds, Path(scratch))
            )
            process.start()
            process.join()
            kept = sorted(map(str, Path(".stress").glob(f"{name}-failed-*")))
            print(f"{name}: {len(kept)} failures", *kept, flush=True)
            failed |= bool(kept or process.exitcode)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
