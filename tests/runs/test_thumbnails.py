import io

import numpy as np
from PIL import Image

from nncov.data import thumbnails


def test_files_cut_from_a_strip_are_those_that_pillow_writes_one_by_one(monkeypatch):
    def alone(pixels):
        Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels).save(
            file := io.BytesIO(), "JPEG", quality=90, subsampling=0
        )
        return file.getvalue()

    monkeypatch.setattr(thumbnails, "PER_STRIP", 10)
    rng, shapes = np.random.default_rng(0), [(28, 28, 1), (32, 32, 3), (13, 64, 3), (1, 2, 1)] * 11
    pictures = [rng.integers(256, size=shape, dtype=np.uint8) for shape in shapes]
    assert thumbnails.jpegs([None, *pictures]) == [None, *map(alone, pictures)]
