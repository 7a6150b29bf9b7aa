import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from nncov.data.batch import Batch
from nncov.data.image_ops import jpeg_round_trip
from nncov.data.input_range import InputRange
from nncov.data.mutators import BUILT_IN
from nncov.data.mutators.paper import PaperBlur
from nncov.fuzzing.chains import Mutant, Step
from nncov.fuzzing.mutation_config import MutationConfig
from nncov.fuzzing.seeds import ImageSeeds
from nncov.fuzzing.validity import ConservativeValidity, PaperValidity

SMOOTH = ndimage.gaussian_filter(np.random.default_rng(0).random((4, 3, 32, 40)), (0, 0, 2, 2))
PIXELS = torch.from_numpy(30 + 190 * (SMOOTH - SMOOTH.min()) / np.ptp(SMOOTH)).to(torch.uint8)
IMAGES = PIXELS / 255


def applied(name, strength, draws=(0.75, 0.25, 0.5, 0.5), images=IMAGES):
    mutator = BUILT_IN[name]() if isinstance(name, str) else name
    mutator.prepare(lambda rows: images[rows], len(images))
    count = len(images)
    return mutator.apply(images.clone(), torch.full((count, 1, 1, 1), float(strength)), torch.tensor([draws] * count))


def create_engine(preset="default"):
    seeds = ImageSeeds(Batch(PIXELS, torch.arange(4)), InputRange.of(PIXELS, None), "first")
    return MutationConfig(preset, None, None, (), ()).create_engine(seeds, seeds)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("colours", [1, 3, 4])
def test_no_strength_is_no_change_and_more_is_more(name, colours):
    images = IMAGES[:, [0, 1, 2, 0][:colours]]
    none, half, full = ((applied(name, s, images=images) - images).abs().mean() for s in (0, 0.5, 1))
    assert none < (0.003 if name == "jpeg" else 1e-6) and none < half < full


def test_geometry_against_scipy():
    x = IMAGES.numpy()
    shifted = ndimage.shift(x, (0, 0, -3, 0), order=0, mode="nearest")
    np.testing.assert_allclose(applied("shift", 1), shifted, atol=1e-5)
    assert BUILT_IN["shift"]().describe(1, [0.75], (32, 40)) == "shifted 3 px up"
    turned = ndimage.rotate(x, -15, axes=(2, 3), reshape=False, order=1, mode="nearest")  # scipy turns anticlockwise.
    np.testing.assert_allclose(applied("rotate", 1), turned, atol=1e-5)
    assert BUILT_IN["rotate"]().describe(1, [0.75], (32, 40)) == "rotated 15.0° clockwise"
    centre = np.array([15.5, 19.5])
    for name, matrix in {"scale": np.eye(2) / 1.15, "shear": np.array([[1, 0], [np.tan(np.radians(10)), 1]])}.items():
        expected = ndimage.affine_transform(x[0, 0], matrix, centre - matrix @ centre, order=1, mode="nearest")
        np.testing.assert_allclose(applied(name, 1)[0, 0], expected, atol=1e-5)


def test_tone_and_texture_against_their_definitions():
    x, mean = IMAGES, IMAGES.mean((1, 2, 3), keepdim=True)
    torch.testing.assert_close(applied("contrast", 1), mean + 1.4 * (x - mean))
    torch.testing.assert_close(applied("brightness", 0.5, (0.1, 0, 0, 0)), x - 0.05)
    torch.testing.assert_close(applied("gamma", 1), x**1.4)
    blurred = ndimage.gaussian_filter(x.numpy(), (0, 0, 0.5, 0.5), mode="nearest", radius=(0, 0, 2, 2))
    np.testing.assert_allclose(applied("blur", 1), blurred, atol=1e-5)
    assert (applied("noise", 1) - x)[0].std() == pytest.approx(0.03, rel=0.05)
    covered = x.clone()
    covered[:, :, 21:25, 9:13] = 0.5
    assert torch.equal(applied("occlusion", 1), covered)
    Image.fromarray(PIXELS[0].permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "JPEG", quality=70, subsampling=0)
    np.testing.assert_allclose(applied("jpeg", 1)[0].permute(1, 2, 0) * 255, np.asarray(Image.open(file)), atol=1e-3)
    # A donor that is the picture, brighter and with more contrast, is what the style moves towards.
    pair = torch.stack([x[0], 0.1 + 1.3 * x[0]])
    torch.testing.assert_close(applied("style", 1, images=pair)[0], pair[0].lerp(pair[1], 0.4), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("draw", "peer"), [(0.1, ndimage.uniform_filter), (0.9, ndimage.median_filter)])
def test_the_papers_blurs(draw, peer):
    expected = peer(IMAGES.numpy(), (1, 1, 5, 5), mode="nearest")
    np.testing.assert_allclose(applied(PaperBlur(), 1, (draw, 0, 0, 0)), expected, atol=1e-5)


def test_each_validity_rule_rejects_on_its_own():
    seed = torch.tensor([0.2, 0.8]).repeat(50).view(1, 1, 10, 10)
    spotted, more_spotted, faint = seed.clone(), seed.clone(), 0.5 + (seed - 0.5) / 30
    spotted[..., 0, :2] += 0.3
    more_spotted[..., 0, :4] += 0.3
    mutants, seeds = [seed + 0.09, seed + 0.11, spotted, more_spotted, faint.mT], [seed] * 4 + [faint]
    assert ConservativeValidity().holds(torch.cat(mutants), torch.cat(seeds)).tolist() == [
        True,
        False,
        True,
        False,
        False,
    ]
    black = torch.full_like(seed, 0.1)
    few, many = (torch.where(torch.arange(100).view_as(seed) < count, 1.0, black) for count in (39, 40))
    assert PaperValidity().holds(torch.cat([few, many, black + 0.8]), black.expand(3, -1, -1, -1)).tolist() == [1, 0, 1]


@given(st.integers(0, 1000), st.sampled_from(["default", "nlc-paper"]))
def test_lineages_keep_to_the_rules_and_render_alike_in_any_batch(seed, preset):
    engine, rng, lineage = create_engine(preset), np.random.default_rng(seed), [Mutant(seed % 4)]
    for _ in range(20):
        lineage += engine.vary_all(lineage[-1:], rng)
        used = [step.mutator for step in lineage[-1].chain]
        assert 0 < len(used) <= engine.validity.steps and sum(engine.mutators[at].geometric for at in used) <= 1
        assert preset != "default" or len(set(used)) == len(used)
    together = engine.render(lineage)
    assert not together.valid[0]
    image = IMAGES[[seed % 4]]
    for step in lineage[-1].chain:
        strength = torch.full((1, 1, 1, 1), step.strength)
        image = engine.mutators[step.mutator].apply(image, strength, torch.tensor([step.draws])).clamp(0, 1)
    assert (together.inputs[-1] != (image[0] * 255).round()).float().mean() < 0.002


def test_the_seed_is_moved_with_its_mutant_wherever_the_move_is():
    engine = create_engine()
    shift, brighten = Step(0, 1, (0, 0, 0, 0)), Step(list(BUILT_IN).index("brightness"), 0.4, (0.9, 0, 0, 0))
    rendered = engine.render([Mutant(0, (shift, brighten)), Mutant(0, (brighten, shift))])
    assert rendered.valid.all()
    assert torch.equal(*rendered.inputs) and min(rendered.similarities()) > 0.99


@pytest.mark.parametrize("colours", [1, 3, 4])
def test_pictures_that_share_a_jpeg_file_come_out_as_they_would_alone(colours):
    images, qualities = torch.rand(4, colours, 13, 10), [70, 90, 70, 70]
    for image, quality, found in zip(images, qualities, jpeg_round_trip(images, qualities), strict=True):
        pixels = (image * 255).round().byte()
        alone = pixels.permute(1, 2, 0) if colours == 3 else pixels[-1]
        Image.fromarray(alone.numpy()).save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
        found = found.permute(1, 2, 0) if colours == 3 else found[-1]
        np.testing.assert_allclose(found * 255, np.asarray(Image.open(file)), atol=1e-3)
