"""Results as tables and JSON, and the codes of the criteria's warnings."""

import pytest
import torch

from nncov import Activations, Result
from tests.support.batches import layer, result_of, traces


def test_the_frame_has_a_row_for_each_layer():
    suite = Activations({"a": torch.tensor([[3.0, 2, 1, 0]]), "b": torch.tensor([[0.0, 1]])})
    frame = result_of("tknc:k=1", suite).to_frame()
    assert list(frame.columns) == ["layer", "value", "covered", "total", "fraction"]
    assert frame.drop(columns="fraction").to_numpy().tolist() == [["a", 0.25, 1, 4], ["b", 0.5, 1, 2]]


def test_a_plain_warning_gets_a_code():
    result = Result("mine", "mine", {}, "count", 1, warnings=("Take care.",))
    assert result.warnings[0].code == "unclassified"
    assert result.to_dict()["warnings"] == ["Take care."]
    assert result.to_dict()["warning_codes"] == ["unclassified"]
    assert result.to_frame().empty


TWO_LAYERS = Activations({"a": torch.zeros(1, 1), "wide": torch.zeros(1, 700)})


@pytest.mark.parametrize(
    ("spec", "suite", "reference", "code"),
    [
        ("kmnc", TWO_LAYERS, layer([[0], [1]]), "layers-without-reference"),
        ("cc", TWO_LAYERS, layer([[0], [1]]), "layers-without-reference"),
        ("nlc:memory=1", TWO_LAYERS, None, "nlc-layers-too-wide"),
        ("dsc", traces([[0]], [7]), traces([[0], [1]], [0, 1]), "surprise-undefined"),
    ],
)
def test_warning_codes(spec, suite, reference, code):
    assert result_of(spec, suite, reference).to_dict()["warning_codes"] == [code]
