"""A real photo, saved as cameras, phones and editors save it, and decoding ahead of the model."""

import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image

from nncov import NncovError
from nncov.data.formats import image_folder as folder
from nncov.data.formats.image_folder import map_ahead
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from nncov.errors import option, use_option_formatter
from tests.support import outside

BEST = {"quality": 98, "subsampling": 0}
# How a camera stores an upright scene, from the EXIF standard's account of where row 0 and column 0 are.
STORED = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: x[:, ::-1].swapaxes(0, 1),
    7: lambda x: x[::-1, ::-1].swapaxes(0, 1),
    8: lambda x: x[::-1].swapaxes(0, 1),
}


@pytest.fixture(scope="module")
def photo():
    with Image.open(outside.shared("data/imagenet-sample/n01440764/n01440764.jpg")) as image:
        return np.asarray(image.convert("RGB").resize((96, 64)))


def batches(path, size=None, **options):
    return open_suite(path, ReadOptions(**{"channels": 3, **options})).batches(size)


def error(path, expected, **options):
    """The mean distance, in 8-bit levels, of the folder's only picture from what is expected."""
    (batch,) = batches(path, **options)
    assert batch.inputs.shape[:3] == (1, *expected.shape[:2])
    return np.abs(batch.inputs[0].numpy() - np.atleast_3d(expected).astype(float)).mean()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("name", ["IMG_1.JPG", "a.png", "a.webp", "a.TIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_upright(tmp_path, photo, orientation, name):
    options = {"IMG_1.JPG": BEST, "a.webp": {"lossless": True}}.get(name, {})
    Image.fromarray(STORED[orientation](photo).copy()).save(tmp_path / name, exif=exif(orientation), **options)
    assert error(tmp_path, photo) <= (2 if options is BEST else 0)


def test_a_tag_of_the_wrong_type_does_not_stop_the_rotation(tmp_path, photo):
    # Orientation 6, and XResolution as text where a fraction belongs.
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"n/a\0")
    block = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(STORED[6](photo).copy()).save(tmp_path / "a.jpg", exif=block, dpi=(72, 72), **BEST)
    assert error(tmp_path, photo) <= 2


@pytest.mark.parametrize("name", ["DSC.MPO", "DSC.JPG"])
def test_of_several_frames_the_first_is_read(tmp_path, photo, name):
    frames = {"save_all": True, "append_images": [Image.new("RGB", (16, 16))]}
    Image.fromarray(STORED[8](photo).copy()).save(tmp_path / name, "MPO", exif=exif(8), **frames, **BEST)
    assert error(tmp_path, photo) <= 2


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk_with_black_ink(tmp_path, photo, name):
    light = photo.max(2, keepdims=True).clip(1)
    inks = np.dstack([255 - photo / light * 255, 255 - light]).round().astype(np.uint8)
    Image.frombytes("CMYK", (96, 64), inks.tobytes()).save(tmp_path / name, **(BEST if name == "a.jpg" else {}))
    assert (b"Adobe" in (tmp_path / name).read_bytes()) == (name == "a.jpg")  # Whose inks are stored inverted.
    assert error(tmp_path, photo) <= 2


@pytest.mark.parametrize(("name", "transparency"), [("a.gif", 3), ("a.png", 3), ("a.png", bytes(range(64)))])
def test_a_palette_with_transparency(tmp_path, photo, name, transparency):
    image = Image.fromarray(photo).quantize(64)
    image.save(tmp_path / name, transparency=transparency)
    assert error(tmp_path, np.reshape(image.getpalette(), (-1, 3))[np.asarray(image)]) == 0


@pytest.mark.parametrize("channels", [slice(1), slice(3)], ids=["grey", "colour"])
def test_alpha_is_dropped_unless_the_model_takes_it(tmp_path, photo, channels):
    alpha = photo[::-1, :, 0]
    Image.fromarray(np.dstack([photo[..., channels], alpha])).save(tmp_path / "a.png")
    colour = np.broadcast_to(photo[..., channels], photo.shape)
    assert error(tmp_path, colour) == error(tmp_path, np.dstack([colour, alpha]), channels=4) == 0


def png16(values):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = values.shape
    head = struct.pack(">2I5B", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png_is_scaled(tmp_path, photo, channels):
    # Low bytes that differ from the high ones, so that reading the wrong half shows.
    values = np.dstack([photo, photo[..., 0]])[..., :channels].astype(int) * 256 + 128
    (tmp_path / "a.png").write_bytes(png16(values))
    assert error(tmp_path, photo if channels > 2 else photo[..., 0]) == 0


@pytest.mark.parametrize("order", ["<u2", ">u2"])
def test_16_bit_tiff_is_scaled(tmp_path, photo, order):
    Image.fromarray((photo[..., 0].astype(int) * 256 + 128).astype(order)).save(tmp_path / "a.tiff")
    assert error(tmp_path, photo[..., 0], channels=1) == 0


def test_heic_is_named_whatever_its_extension(tmp_path):
    for name in ("IMG_1.HEIC", "IMG_2.JPG"):
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))
        with pytest.raises(NncovError, match=f"{name}: it is HEIC.*JPEG"):
            list(batches(tmp_path / name))


def shades(root, count):
    for number in range(count):
        Image.new("L", (2, 2), number).save(root / f"{number:03}.png")
    return root


def test_what_systems_leave_is_ignored_and_odd_class_names_are_not(tmp_path):
    clutter = [".DS_Store", "a/._1.jpg", "a/Thumbs.db", "a/desktop.ini", "a/IMG.AAE", "a/IMG.MOV", "__MACOSX/a/1.jpg"]
    for name in (*clutter, "$RECYCLE.BIN/1.jpg", "a/@eaDir/1.jpg", ".thumbnails/1.jpg", "__background__/.keep"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    shades(tmp_path / "a", 1), shades(tmp_path / "__background__", 1)
    assert next(batches(tmp_path)).names == ["__background__/000.png", "a/000.png"]


def test_a_picture_too_large_for_one_input_needs_a_size(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MAX_INPUT_BYTES", 11)
    with pytest.raises(NncovError, match=r"over the limit.*image_size="):
        next(batches(shades(tmp_path, 1)))
    assert len(next(batches(tmp_path, resize=lambda image: image.resize((1, 1))))) == 1


def test_the_next_batch_is_decoded_while_the_caller_works(tmp_path):
    seen, enough = [], threading.Event()

    def resize(image):
        seen.append(image.getpixel((0, 0)))
        if len(seen) == 8:
            enough.set()
        return image

    reader = batches(shades(tmp_path, 30), 4, channels=1, resize=resize)
    first = next(reader)
    assert enough.wait(60) and sorted(seen) == list(range(8))
    assert [int(x.max()) for batch in (first, *reader) for x in batch.inputs] == list(range(30))


def test_unreadable_pictures_surface_in_their_place(tmp_path):
    shades(tmp_path, 12)
    for number in (0, 5, 6):
        (tmp_path / f"{number:03}.png").write_text("x")
    kept = [batch.indices.tolist() for batch in batches(tmp_path, 2, skip_unreadable=True)]
    assert kept == [[1, 2], [3, 4], [7, 8], [9, 10], [11]]
    reader = batches(shades(tmp_path, 1), 4)
    assert next(reader).indices.tolist() == [0, 1, 2, 3]
    with pytest.raises(NncovError, match=r"005\.png"):
        next(reader)


def test_results_keep_their_order_when_later_ones_finish_first(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    second_done = threading.Event()

    def work(number):
        assert number or second_done.wait(60)
        second_done.set()
        return number

    assert list(map_ahead(work, range(5), 2)) == [0, 1, 2, 3, 4]


def test_threads_name_options_in_the_callers_terms():
    with use_option_formatter(lambda name, value: f"--{name}"):
        assert list(map_ahead(option, ["labels", "classes", "text"], 2)) == ["--labels", "--classes", "--text"]
