"""Transformers and ONNX files, against plain inference."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import nncov
from benchmarks import material
from benchmarks.baseline import choose_fastest, seconds_of
from benchmarks.figures import Figure
from benchmarks.memory import peak_megabytes
from benchmarks.overhead import SENTENCES, Case, compare, photo_case, ready_images, resnet20_case


def distilgpt2() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        data = ["--test", material.data_path("sst2/dev.tsv"), "--train", material.data_path("sst2/train.tsv")]
        job = ["--model", "hf:distilbert/distilgpt2", *data, "--train-limit", SENTENCES, "--out", Path(scratch, "run")]
        peak = peak_megabytes("measure", *job)
    yield Figure("distilgpt2, peak memory of the default set against 4 GB", peak / 4000, f"{peak:.0f} MB", at_most=1)


def onnx() -> Iterator[Figure]:
    yield from _compare_onnx("ResNet-20", resnet20_case, (4, 16, 64, 256), trial_inputs=4096)
    photos = partial(photo_case, "timm:resnet18.a1_in1k")
    yield from _compare_onnx("ResNet-18", photos, (1, 4, 16), trial_inputs=128)


def onnx_case(path: Path, case: Case):
    source, train, test = case()
    return nncov.load_model(path, mean=source.mean, std=source.std), train, test


def export(path: Path, case: Case) -> None:
    module, inputs = ready_images(case)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), (inputs[:2],), path, input_names=["x"], dynamic_shapes=[{0: "n"}], verbose=False
        )


def time_onnx_loop(path: Path, case: Case, batch_size: int, limit: int | None) -> float:
    import onnxruntime

    batches = [batch.numpy() for batch in ready_images(case)[1][:limit].split(batch_size)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    session.run(None, {"x": batches[0]})
    return seconds_of(lambda: [session.run(None, {"x": batch})[0].argmax(1) for batch in batches])


def _compare_onnx(name: str, case: Case, batch_sizes: tuple[int, ...], trial_inputs: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        export(path, case)
        candidates = {f"at batch {size}": partial(time_onnx_loop, path, case, size) for size in batch_sizes}
        loop = choose_fastest(candidates, trial_inputs)
        yield from compare(f"{name} in ONNX", partial(onnx_case, path, case), loop, {"measure": 1.3})
