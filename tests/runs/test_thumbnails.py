import io

import numpy as np
from PIL import Image

from nncov.data import image_ops


def test_each_thumbnail_is_the_file_that_pillow_writes():
    def alone(pixels):
        Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels).save(
            file := io.BytesIO(), "JPEG", quality=90, subsampling=0
        )
        return file.getvalue()

    rng, shapes = np.random.default_rng(0), [(28, 28, 1), (32, 32, 3), (13, 64, 3), (1, 2, 1)]
    images = [rng.integers(256, size=shape, dtype=np.uint8) for shape in shapes]
    assert image_ops.encode_thumbnails([None, *images]) == [None, *map(alone, images)]
