"""Images with more than 8 bits share one scale, and are never clipped or stretched in silence."""

import numpy as np
import pytest
from PIL import Image
from torch import nn

import nncov
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite


def save(folder, dtype, values):
    for number, value in enumerate(values):
        Image.fromarray(np.full((2, 2), value, dtype)).save(folder / f"{number}.tif")
    return folder


def read(data, **options):
    suite = open_suite(data, ReadOptions(**options))
    return [level for batch in suite.batches(None) for level in batch.inputs[:, 0, 0, 0].tolist()], suite.sources[0]


@pytest.mark.parametrize(("dtype", "level"), [(np.float32, 40), (np.int32, 100_000), (np.int32, -500)])
def test_values_outside_the_default_range_need_the_option(tmp_path, dtype, level):
    values = sorted([level, 2 * level])
    with pytest.raises(nncov.NncovError, match=r"range from .* pixel_range="):
        read(save(tmp_path, dtype, values))
    black = values[0] - abs(level)
    assert read(tmp_path, pixel_range=(black, black + 5 * abs(level)))[0] == [51, 102]


@pytest.mark.parametrize(("dtype", "white"), [(np.float32, 1), (np.uint16, 65535), (np.int32, 65535)])
def test_the_default_range_is_an_assumption(tmp_path, dtype, white):
    levels, source = read(save(tmp_path, dtype, [0.2 * white, 0.4 * white]))
    assert levels == [51, 102] and not source.warnings
    assert [assumption.option for assumption in source.assumptions] == ["pixel_range"]


def test_12_bits_in_a_16_bit_file_are_warned_of(tmp_path):
    _, source = read(save(tmp_path, np.uint16, [819, 4095]))
    assert [warning.code for warning in source.warnings] == ["images-nearly-black"]
    assert read(tmp_path, pixel_range=(0, 4095))[0] == [51, 255]


def test_nan_pixels_and_images_in_memory_are_checked_too(tmp_path):
    with pytest.raises(nncov.NncovError, match="NaN"):
        read(save(tmp_path, np.float32, [np.nan]))
    images = [Image.fromarray(np.full((2, 2), 40, np.float32))]
    with pytest.raises(nncov.NncovError, match="pixel_range="):
        read(images)
    assert read(images, pixel_range=(0, 200))[0] == [51]


def test_a_profile_is_refused_for_another_pixel_range(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten())
    profile = nncov.fit(model, save(tmp_path, np.uint16, [819, 4095]), pixel_range=(0, 4095))
    with pytest.raises(nncov.NncovError, match="pixel_range="):
        nncov.measure(model, tmp_path, profile=profile)
