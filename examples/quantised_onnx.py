"""Fuzz an int8 copy of an ONNX model against the original: nncov demo, then python examples/quantised_onnx.py"""

import numpy as np
import torch
from onnxruntime.quantization import CalibrationDataReader, quantize_static

import nncov

network = nncov.load_model("zoo:digits-cnn", weights="nncov-demo/weights.safetensors").module.eval()
pictures = np.load("nncov-demo/train.npz")["x"][:200, None] / np.float32(255)
torch.onnx.export(network, (torch.from_numpy(pictures),), "digits.onnx", dynamic_shapes=[{0: "batch"}], verbose=False)


class Calibration(CalibrationDataReader):
    batches = iter([{"x": pictures}])

    def get_next(self):
        return next(self.batches, None)


quantize_static("digits.onnx", "digits-int8.onnx", Calibration())
print(nncov.measure("digits-int8.onnx", "nncov-demo/full.npz", criteria=["nc", "nlc"]))
campaign = nncov.fuzz(
    "digits-int8.onnx", "nncov-demo/full.npz", against="digits.onnx", budget=5000, out="int8-findings"
)
print(f"the two disagree on mutants of {campaign.seeds_broken} of {campaign.seeds} seeds")
