"""The camera and weather conditions, and the mutators of a text's content."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import nncov
from nncov.data.batch import Batch
from nncov.data.input_range import InputRange
from nncov.data.mutators import BUILT_IN, CONDITIONS
from nncov.data.mutators.text import find_protected_words
from nncov.data.mutators.text_content import AddedSentence, NameSwap, PlaceSwap
from nncov.data.records import Records
from nncov.fuzzing.chains import Mutant, Step
from nncov.fuzzing.mutation_config import MutationConfig
from nncov.fuzzing.seeds import ImageSeeds, RecordSeeds
from tests.fuzzing.test_mutators import IMAGES, PIXELS, applied

KINDS = {kind.name: kind for group in CONDITIONS.values() for kind in group}
GREY = torch.full((1, 3, 32, 32), 0.25)
DRAWS = st.tuples(*[st.floats(0, 0.9999)] * 4)


def image_mutators(specs):
    seeds = ImageSeeds(Batch(PIXELS, torch.arange(4)), InputRange.of(PIXELS, None), "first")
    return [
        mutator.name for mutator in MutationConfig("default", specs, None, (), ()).create_engine(seeds, seeds).mutators
    ]


def text_rules(specs, columns=("text",)):
    seeds = RecordSeeds(Batch.of_records(Records(columns, [("a",) * len(columns)], True), torch.arange(1)))
    return MutationConfig("default", specs, None, (), ()).create_engine(seeds, seeds).validity


@pytest.mark.parametrize("name", KINDS)
def test_conditions_grow_from_no_change_and_do_not_depend_on_the_batch(name):
    none, weak, full = ((applied(KINDS[name](), s) - IMAGES).abs().mean() for s in (0, 0.2, 1))
    assert none < 1e-6 and none < weak < full
    strength, draws = torch.rand(4, 1, 1, 1), torch.rand(4, 4)
    together = KINDS[name]().apply(IMAGES.clone(), strength, draws)
    alone = KINDS[name]().apply(IMAGES[2:3].clone(), strength[2:3], draws[2:3])
    torch.testing.assert_close(together[2:3], alone)
    for shape in [(2, 1, 1, 1), (1, 4, 3, 200), (1, 2, 200, 201)]:
        changed = applied(KINDS[name](), 1, images=torch.rand(shape))
        assert changed.shape == shape and changed.isfinite().all()


def test_conditions_against_their_definitions():
    def at_full(name, draws=(0, 0.25, 0.5, 0.5), images=IMAGES, **params):
        return applied(KINDS[name](**params), 1, draws, images)

    x = IMAGES.numpy()
    across = ndimage.uniform_filter(x, (1, 1, 1, 5), mode="nearest")
    np.testing.assert_allclose(at_full("motion_blur", length=4), across, atol=1e-5)
    down = ndimage.uniform_filter(x, (1, 1, 3, 1), mode="nearest")
    np.testing.assert_allclose(at_full("motion_blur", (0.5, 0, 0, 0), length=2), down, atol=1e-5)
    corner = 2 - 2**0.5
    disc = np.array([[[[corner, 1, corner], [1, 1, 1], [corner, 1, corner]]]])
    np.testing.assert_allclose(at_full("defocus"), ndimage.convolve(x, disc / disc.sum(), mode="nearest"), atol=1e-5)
    torch.testing.assert_close(at_full("overexposure") ** 2.2, 4 * IMAGES**2.2)
    torch.testing.assert_close(at_full("low_light", stops=3, sd=0) ** 2.2, IMAGES**2.2 / 8)
    assert at_full("colour_cast", images=GREY)[0, :, 0, 0].tolist() == pytest.approx([0.325, 0.2125, 0.2125])
    assert at_full("vignette", images=GREY)[0, 0, 0, 0] == pytest.approx(0.25 * (1 - 0.9 * (31 / 32) ** 2))
    assert at_full("shot_noise", images=GREY).std() == pytest.approx(0.04, rel=0.05)
    blocks = at_full("pixelate", block=4)
    assert torch.equal(blocks, blocks[..., ::4, ::4].repeat_interleave(4, 2).repeat_interleave(4, 3))
    shaded = at_full("shadow", images=GREY)
    assert (shaded.min(), shaded.max()) == pytest.approx((0.075, 0.25), abs=1e-3)
    opacity = (at_full("fog", images=GREY) - 0.25) / (0.7 - 0.25)
    assert 0.449 < opacity.min() < opacity.max() < 0.751


def test_a_campaign_uses_conditions_only_when_they_are_named():
    class Fog(nncov.Mutator):
        name = "fog"

        def apply(self, images, strength, draws):
            return images

    assert image_mutators(None) == image_mutators(["all"]) == list(BUILT_IN)
    assert image_mutators(["noise", "weather"]) == ["shadow", "fog", "rain", "snow", "glare", "noise"]
    assert image_mutators(["all", Fog]) == [*BUILT_IN, "fog"]


def test_conditions_alone_get_wider_bounds():
    seeds = ImageSeeds(Batch(PIXELS, torch.arange(4)), InputRange.of(PIXELS, None), "first")
    fog = [Mutant(0, (Step(0, 0.8, (0.5, 0.5, 0.5, 0.5)),))]
    for specs, bounds, is_valid in [("fog", None, True), (["fog", "noise"], None, False), ("fog", "rms=0.1", False)]:
        engine = MutationConfig("default", specs, bounds, (), ()).create_engine(seeds, seeds)
        assert engine.render(fog).valid.tolist() == [is_valid]


def test_swaps_keep_gender_case_and_who_is_who():
    first = (0, 0, 0, 0)
    assert NameSwap().apply("John told Mary that JOHN's dog and john left.", 1, first) == (
        "Adam told Aaliyah that ADAM's dog and john left."
    )
    assert NameSwap().apply("john , peter and adam", 0.5, first) == "ahmed , alan and adam"
    assert PlaceSwap().apply("from new mexico to mexico and paris", 1, first) == (
        "from new mexico to afghanistan and amsterdam"
    )
    assert NameSwap().apply_together(["Anna sings.", "Tom hears Anna."], 1, first) == [
        "Aaliyah sings.",
        "Adam hears Aaliyah.",
    ]


def test_added_sentences_are_written_as_the_text_is():
    assert (
        AddedSentence().apply("a fine film .", 0.2, (0.9, 0, 0, 0)) == "a fine film . this was written on a tuesday ."
    )
    assert AddedSentence().apply("Fine", 0.2, (0.9, 0, 0, 0)) == "This was written on a Tuesday. Fine"
    everything = AddedSentence(12).apply("Fine.", 1, (0, 0, 0, 0))
    assert everything.count(".") == 13 and not find_protected_words(everything)
    assert NameSwap().apply(everything, 1, (0, 0, 0, 0)) == PlaceSwap().apply(everything, 1, (0, 0, 0, 0)) == everything


@given(st.sampled_from([NameSwap(), PlaceSwap(), AddedSentence()]), DRAWS, st.booleans())
def test_the_rules_admit_a_change_of_content_only_with_its_mutator(mutator, draws, lower_case):
    seed = "John never met Mary in Paris or Peru."
    seed = seed.lower() if lower_case else seed
    text = mutator.apply(seed, 1, draws)
    assert text_rules([mutator.name]).holds(text, seed)
    assert not text_rules(None).holds(text, seed)
    assert not text_rules([mutator.name]).holds(text.replace("never ", ""), seed)


def test_the_rules_refuse_other_changes_of_content():
    rules, seed = text_rules(["name", "place", "sentence"]), "John met Peter, and John left."
    assert rules.holds("Adam met Ivan, and Adam left. My keyboard is grey.", seed)
    for text in ["Adam met Ivan, and Ivan left.", "Mary met Ivan, and Mary left.", f"{seed} It was awful."]:
        assert not rules.holds(text, seed)
    assert not rules.holds(seed + " My keyboard is grey." * 6, seed)
    with pytest.raises(nncov.UsageError, match="one text of a pair"):
        text_rules(["name"], ("premise", "hypothesis"))
