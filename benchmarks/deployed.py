"""Transformers and ONNX files, against plain inference."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

import nncov
from benchmarks import material
from benchmarks.figures import Figure, median_seconds
from benchmarks.memory import peak_megabytes
from benchmarks.overhead import SENTENCES, normalised


def distilgpt2() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        data = ["--test", material.data_path("sst2/dev.tsv"), "--train", material.data_path("sst2/train.tsv")]
        job = ["--model", "hf:distilbert/distilgpt2", *data, "--train-limit", SENTENCES, "--out", Path(scratch, "run")]
        peak = peak_megabytes("measure", *job)
    yield Figure("distilgpt2, peak memory of the default set against 4 GB", peak / 4000, f"{peak:.0f} MB", at_most=1)


def onnx() -> Iterator[Figure]:
    yield _onnx("ResNet-20", material.resnet20(), material.cifar("train-0"), material.cifar("test"), 100)
    model, x, y = material.photos("timm:resnet18.a1_in1k")
    yield _onnx("ResNet-18", model, (x[:250], y[:250]), (x[250:], y[250:]), 32)


def _onnx(name, source, train, test, batch) -> Figure:
    import onnxruntime

    ready = [normalised(source, x) for x, _ in (train, test)]
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path, job = Path(scratch, "model.onnx"), {"input_names": ["x"], "dynamic_shapes": [{0: "n"}], "verbose": False}
        torch.onnx.export(source.module.eval(), (ready[0][:2],), path, **job)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        model = nncov.load_model(path, mean=source.mean, std=source.std)
        plain, ours = median_seconds(
            lambda: [session.run(None, {"x": part.numpy()})[0].argmax(1) for x in ready for part in x.split(batch)],
            lambda: nncov.measure(model, test, train=train),
        )
    detail = f"{ours:.1f} s against {plain:.1f} s at batch {batch}"
    return Figure(f"{name} in ONNX, default set against onnxruntime", ours / plain, detail, at_most=1.3)
