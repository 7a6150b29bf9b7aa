"""Descriptions of groups, and the test of whether a described trait is the cause."""

import numpy as np
import pytest
import torch
from torch import nn

from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.data.properties import InputProperties
from nncov.data.property_extraction import compute_image_properties
from nncov.diagnosis.causes import check_cause
from nncov.diagnosis.descriptions import NO_DESCRIPTION, Attributes, describe_group

COUNT = 400
IS_MEMBER = np.arange(COUNT) < 50


def describe(attributes, is_member=IS_MEMBER):
    return describe_group(attributes.take(is_member), attributes.take(~is_member))


def test_darkness_is_named_before_the_low_contrast_and_confidence_that_come_with_it():
    columns = {"contrast": np.where(IS_MEMBER, 0.05, 0.2), "brightness": np.where(IS_MEMBER, 0.18, 0.47)}
    attributes = Attributes(InputProperties("image", COUNT, columns), confidence=np.where(IS_MEMBER, 0.5, 0.9))
    description = describe(attributes)
    assert description.text == "darker (mean 0.18 against 0.47)"
    assert description.only is None


def test_two_columns_describe_a_subgroup():
    age = np.arange(COUNT) % 40 + 20.0
    sex = np.array(["F", "M"], dtype=object).repeat(COUNT // 2)
    attributes = Attributes(InputProperties("table", COUNT, {"age": age, "sex": sex}))
    description = describe(attributes, (age >= 50) & (sex == "F"))
    assert description.text == "age at least 50 (100% against 14%) and sex is F (100% against 43%)"


def test_a_class_and_low_confidence_are_said_to_be_only_that():
    by_class = describe(Attributes(None, labels=np.arange(COUNT) // 50, class_name="abcdefgh".__getitem__))
    assert (by_class.text, by_class.only) == ("only a class: labelled a (100% against 0%)", "class")
    by_confidence = describe(Attributes(None, confidence=np.where(IS_MEMBER, 0.5, 0.9)))
    assert (by_confidence.text, by_confidence.only) == ("only low confidence (mean 0.50 against 0.90)", "confidence")


def test_distinctive_words_are_named():
    texts = ["the plot"] * 30 + ["the Script"] * 20 + ["the film"] * 350
    description = describe(Attributes(InputProperties("text", COUNT), texts=texts))
    assert description.text == "with the word 'plot' or 'script' (100% against 0%)"


def test_labels_that_one_side_lacks_describe_nothing():
    attributes = Attributes(None, labels=np.where(IS_MEMBER, 3, -1))
    assert describe(attributes).text == NO_DESCRIPTION
    assert describe(attributes, np.zeros(COUNT, dtype=bool)).text == NO_DESCRIPTION


def test_a_search_of_many_columns_and_words_does_not_describe_noise():
    generator = np.random.default_rng(0)
    words = [first + second for first in "abcdefghijklmnopqrst" for second in "abcdefghij"]
    texts = [" ".join(generator.choice(words, 30)) for _ in range(COUNT)]
    metadata = {f"column {number}": generator.normal(size=COUNT) for number in range(30)}
    attributes = Attributes(InputProperties("text", COUNT), metadata, texts=texts)
    texts = [describe(attributes, generator.permutation(COUNT) < 8).text for _ in range(20)]
    assert set(texts) == {NO_DESCRIPTION}


@pytest.mark.parametrize("is_cause", [True, False])
def test_darkening_is_a_cause_only_if_it_moves_inputs_into_the_group(is_cause):
    # The model says class 1 if the mean is above 0.3.
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2))
    model[1].weight.data = torch.stack([torch.zeros(192), torch.full((192,), 1 / 192)])
    model[1].bias.data = torch.tensor([0.3, 0.0])
    images = torch.rand(80, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images[:20] *= 0.25
    description = describe(Attributes(compute_image_properties(images)), np.arange(80) < 20)

    def contains(batch):
        return batch.inputs.mean((1, 2, 3)).numpy() < (0.2 if is_cause else 0)

    extractor = ActivationExtractor(model, ModelOptions())
    suite = extractor.reader.open((images, torch.ones(80, dtype=torch.long)))
    with extractor.running():
        outsiders = next(suite.batches(80)).take(slice(20, 80))
        outcome, changed = check_cause(extractor, outsiders, description, contains)
    assert (outcome.change, outcome.inputs, outcome.is_cause) == ("darkening", 60, is_cause)
    assert (outcome.share_before.value, outcome.accuracy_before.value, outcome.accuracy_after.value) == (0, 1, 0)
    torch.testing.assert_close(changed.inputs, 0.25 * images[20:], atol=0.02, rtol=0)
    assert changed.labels.tolist() == [1] * 60
    assert torch.equal(outsiders.inputs, images[20:])
