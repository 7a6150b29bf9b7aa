"""Properties of inputs, and the leaks and duplicates that their signatures reveal."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from nncov.data.batch import Batch, content_hashes
from nncov.data.properties import InputProperties
from nncov.data.property_extraction import compute_image_properties, compute_properties
from nncov.data.records import Records
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from nncov.diagnosis.copies import group_copies
from nncov.diagnosis.leaks import find_duplicates, find_leaks


def make_photos(count, seed):
    noise = np.random.default_rng(seed).normal(size=(count, 32, 32, 1))
    scenes = ndimage.gaussian_filter(noise, (0, 1.5, 1.5, 0)) * 200 + 128
    return scenes.clip(0, 255).astype(np.uint8).repeat(3, axis=3)


def summarise(inputs):
    if isinstance(inputs, Records):
        batch = Batch.of_records(inputs, torch.arange(len(inputs)))
        return compute_properties(batch, None, None), content_hashes(batch)
    pixels = torch.from_numpy(np.array(inputs))
    batch = Batch(pixels, torch.arange(len(pixels)))
    return compute_properties(batch, pixels.movedim(-1, 1), None), content_hashes(batch)


def leaks_of(test, train):
    everything = np.ones(len(test), dtype=bool)
    return find_leaks(*summarise(test), *summarise(train), ~everything, everything)


def table(rows):
    return Records(("age", "job"), list(rows), is_text=False)


def as_jpeg(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=75)
    return np.asarray(Image.open(file))


def test_image_properties_match_closed_forms():
    chessboard = (torch.arange(16)[:, None] + torch.arange(16)) % 2 * torch.ones(3, 1, 1)
    orange = torch.tensor([1.0, 0.5, 0.0]).view(3, 1, 1).expand(3, 16, 16)
    columns = compute_image_properties(torch.stack([chessboard, orange])).columns
    expected = {
        "brightness": [0.5, 0.299 + 0.587 / 2],
        "contrast": [0.5, 0],
        "sharpness": [1, 0],
        "flatness": [0, 1],
        "saturation": [0, 1],
        "warmth": [0, 1],
        "greenness": [0, 0],
    }
    for name, values in expected.items():
        assert columns[name].tolist() == pytest.approx(values, abs=1e-3), name


def test_noise_is_its_standard_deviation():
    images = 0.5 + 0.05 * torch.randn(1, 1, 128, 128, generator=torch.Generator().manual_seed(0))
    assert compute_image_properties(images).columns["noise"][0] == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize("shape", [(3, 3), (8, 8), (40, 23)])
def test_properties_do_not_depend_on_the_batch_or_the_memory_layout(shape):
    images = torch.rand(9, *shape, 3, generator=torch.Generator().manual_seed(0)).movedim(-1, 1)
    together = compute_image_properties(images)
    apart = InputProperties.join([compute_image_properties(image[None].contiguous()) for image in images])
    assert np.array_equal(together.signatures, apart.signatures)
    assert all(np.array_equal(values, apart.columns[name]) for name, values in together.columns.items())


def test_images_of_a_folder_keep_their_size_from_before_resizing(tmp_path):
    Image.new("RGB", (30, 20)).save(tmp_path / "a.png")
    Image.new("RGB", (12, 40)).save(tmp_path / "b.png")
    (batch,) = open_suite(tmp_path, ReadOptions(resize=lambda image: image.resize((8, 8)))).batches(None)
    batch = batch.take([1, 0])
    columns = compute_properties(batch, batch.inputs.movedim(-1, 1), None).columns
    assert (columns["width"].tolist(), columns["height"].tolist()) == ([12, 30], [40, 20])


def test_text_properties():
    properties, _ = summarise(Records.of_texts(["It ISN'T good", "a knot"]))
    assert properties.columns["length"].tolist() == [3, 2]
    assert properties.columns["negation"].tolist() == [1, 0]
    assert properties.columns["capitals"].tolist() == [0.5, 0]


def test_a_column_that_is_empty_in_one_batch_is_joined_and_stored():
    parts = [summarise(table([(30, None)]))[0], summarise(table([(None, "cook")]))[0]]
    restored = InputProperties.from_tree(InputProperties.join(parts).to_tree())
    assert restored.columns["job"].tolist() == [None, "cook"]
    np.testing.assert_array_equal(restored.columns["age"], [30, np.nan])
    assert not restored.without_samples().columns


def test_changed_copies_of_images_are_leaks_and_other_images_are_not():
    train = make_photos(500, 0)
    test = make_photos(100, 1)
    test[0] = train[10]
    test[1] = as_jpeg(train[11])
    test[2] = np.pad(train[12], ((1, 0), (0, 0), (0, 0)))[:-1]
    test[3] = np.asarray(Image.fromarray(train[13]).resize((20, 20)).resize((32, 32)))
    test[4] = test[1]
    test[5] = train[14] * np.array([1, 0.5, 0])
    failed = np.arange(100) >= 81
    leaks = find_leaks(*summarise(test), *summarise(train), failed, np.ones(100, dtype=bool))
    assert leaks.test.tolist() == [0, 1, 2, 3, 4]
    assert leaks.train.tolist() == [10, 11, 12, 13, 11]
    assert leaks.exact.tolist() == [True, False, False, False, False]
    assert leaks.accuracy_without.value == 76 / 95


def test_images_that_all_look_alike_are_not_copies():
    noise = np.random.default_rng(0).normal(0, 12, (600, 32, 32, 3))
    images = (make_photos(2, 0).repeat(300, axis=0) + noise).clip(0, 255).astype(np.uint8)
    assert not len(leaks_of(images[::2], images[1::2]).test)


def test_flat_images_are_copies_only_if_equal():
    images = np.array([0, 100, 200, 100], dtype=np.uint8).reshape(4, 1, 1, 1) * np.ones((8, 8, 3), dtype=np.uint8)
    assert group_copies(*summarise(images)).tolist() == [0, 1, 2, 1]


def test_without_samples_only_exact_copies_are_found_and_a_warning_says_so():
    train = make_photos(5, 0)
    properties, hashes = summarise([train[0], as_jpeg(train[1])])
    judged = np.ones(2, dtype=bool)
    leaks = find_leaks(properties.without_samples(), hashes, *summarise(train), ~judged, judged)
    assert leaks.test.tolist() == [0]
    assert [warning.code for warning in leaks.warnings] == ["exact-copies-only"]


@pytest.mark.parametrize("copies", [12, 60])
def test_many_noisy_copies_of_a_scene_form_one_set_in_any_order(copies):
    generator = np.random.default_rng(0)
    scenes = generator.permutation(np.concatenate([np.arange(100), np.arange(3).repeat(copies)]))
    noise = generator.normal(0, 3, (len(scenes), 32, 32, 3))
    images = (make_photos(100, 0)[scenes] + noise).clip(0, 255).astype(np.uint8)
    assert group_copies(*summarise(images)).tolist() == [scenes.tolist().index(scene) for scene in scenes]


def test_texts_are_copies_whatever_their_case_spacing_and_punctuation():
    train = Records.of_texts(["A fine film.", "It costs 1.5", "so \N{THUMBS UP SIGN}", "?!"])
    test = Records.of_texts(["a  FINE film !", "It costs 15", "so \N{THUMBS DOWN SIGN}", "...", "Not a fine film."])
    assert leaks_of(test, train).test.tolist() == [0]


def test_rows_that_repeat_naturally_are_not_leaks():
    rows = [(age, "cook") for age in np.random.default_rng(0).integers(0, 2000, 1500).tolist()]
    leaks = leaks_of(table(rows[:500]), table(rows[500:]))
    assert not len(leaks.test)
    assert [warning.code for warning in leaks.warnings] == ["rows-equal-by-chance"]


def test_copied_rows_are_leaks_even_if_the_training_data_is_oversampled():
    train = table([(age, "cook") for age in range(500)] * 2)
    test = table([(float(age), "Cook") for age in range(450, 950)])
    assert leaks_of(test, train).test.tolist() == list(range(50))


def test_duplicates_with_conflicting_labels_come_first():
    sets = find_duplicates(None, np.array([1, 1, 1, 2, 3, 2]), np.array([0, -1, 0, 0, 0, 1]))
    assert sets.groups == [[3, 5], [0, 1, 2]]
    assert sets.conflicting == [[3, 5]]


def test_no_inputs_have_no_copies():
    properties, hashes = summarise(make_photos(2, 0))
    assert not len(group_copies(properties.take(slice(0)), hashes[:0]))
