import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_jaccard_index

import nncov
from nncov.cli.app import main
from nncov.data.formats.mask_folder import pair_masks
from nncov.data.mutators.geometry import Motion
from nncov.tasks import score_maps
from nncov.tasks.mask_changes import find_changes, move_regions
from nncov.tasks.mask_drawing import draw_mask

COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]], np.uint8)


def by_colour(order=(0, 1, 2, 3)):
    """A segmenter that sees one pixel at a time, and so is exactly shift-equivariant."""
    layer = nn.Conv2d(3, 4, 1)
    layer.weight.data = 10 * torch.eye(4)[list(order), 1:, None, None]
    layer.bias.data = 5 * torch.eye(4)[list(order), 0]
    return layer


def scenes(count=6, height=24, width=32):
    """Return images with one coloured square each, and their masks."""
    rng = np.random.default_rng(0)
    masks = np.zeros((count, height, width), np.uint8)
    for index, mask in enumerate(masks):
        top, left = rng.integers(2, 12, 2)
        mask[top : top + 8, left : left + 8] = index % 3 + 1
    return COLOURS[masks], masks


def save(folder, pictures, name="{}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, picture in enumerate(pictures):
        (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(folder / name.format(index))
    return folder


def measure(model, data, **options):
    return nncov.measure(model, data, criteria=["nc"], **options)


def library_metrics(logits, masks, ignore_index=None):
    masks = torch.as_tensor(masks).long()
    logits = F.interpolate(logits, masks.shape[1:], mode="bilinear").argmax(1), masks, logits.shape[1]
    return {
        "miou": pytest.approx(float(multiclass_jaccard_index(*logits, ignore_index=ignore_index)), abs=1e-6),
        "pixel_accuracy": pytest.approx(float(multiclass_accuracy(*logits, "micro", ignore_index=ignore_index))),
    }


def codes(run):
    return {warning.code for warning in run.warnings}


class Wrapped(nn.Module):
    def __init__(self, network, finish):
        super().__init__()
        self.network, self.finish = network, finish

    def forward(self, x):
        return self.finish(self.network(x))


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(2, 7), st.sampled_from([1, 3]), st.sampled_from([255, -100, 0]))
def test_metrics_equal_torchmetrics(seed, classes, stride, ignored):
    torch.manual_seed(seed)
    network = nn.Conv2d(3, classes, 3, stride, 1, bias=False)
    x = torch.rand(5, 3, 12, 18)
    masks = torch.randint(classes - seed % 2, (5, 12, 18)).masked_fill(torch.rand(5, 12, 18) < 0.2, ignored)
    run = measure(network, (x, masks), ignore_index=ignored, task="segmentation", batch_size=2)
    assert run.metrics == library_metrics(network(x), masks, ignored)


def test_iou_by_class_of_a_hand_worked_case():
    predicted = np.array([[[0, 0, 1, 1], [0, 0, 1, 2]]])
    masks = np.array([[[0, 1, 1, 1], [0, 255, 1, 1]]])
    run = measure(by_colour(), (COLOURS[predicted], masks), classes=["sky", "cat", "dog", "car"], channels="last")
    assert run.task == "segmentation"
    assert run.metrics == {"miou": pytest.approx((2 / 3 + 3 / 5 + 0) / 3), "pixel_accuracy": pytest.approx(5 / 7)}
    (table,) = run.metric_tables
    assert [list(row) for row in table.rows] == [
        ["sky", 2 / 3, 1, 2, None],
        ["cat", 3 / 5, 3 / 5, 5, "sky"],
        ["dog", 0, None, 0, None],
    ]
    assert "Pixels marked 255 are ignored." in [assumption.message for assumption in run.assumptions]


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: {"aux": -y, "out": y},
        lambda y: (y, -y),
        lambda y: y.softmax(1),
        lambda y: y.argmax(1),
        lambda y: y.movedim(1, 3),
    ],
)
def test_forms_of_output(finish):
    run = measure(Wrapped(by_colour(), finish), scenes(), task="segmentation")
    assert run.metrics == {"miou": 1, "pixel_accuracy": 1}


@pytest.mark.parametrize("finish", [lambda y: y[:, 1:2] - 5, lambda y: (y[:, 1] - 5).sigmoid()])
def test_one_channel_with_black_and_white_masks(finish, tmp_path):
    x, masks = scenes()
    white = (masks == 1).astype(np.uint8) * 255
    for suffix in ("png", "jpg"):
        labels = save(tmp_path / suffix, white, "{}." + suffix)
        assert measure(Wrapped(by_colour(), finish), save(tmp_path / "x", x), labels=labels).metrics["miou"] == 1
    white[5, 0, 0] = 1
    with pytest.raises(nncov.NncovError, match="ignore_index=255"):
        measure(Wrapped(by_colour(), finish), (x, white), task="segmentation")


def with_palette(mask, palette):
    image = Image.fromarray(mask)
    image.putpalette(np.ravel(palette).tolist())
    return image


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (lambda mask: with_palette(mask, COLOURS[::-1]), {}),
        (lambda mask: with_palette(3 - mask, np.repeat([3, 2, 1, 0], 3)), {}),
        (lambda mask: mask.astype(np.uint16), {}),
        (lambda mask: np.stack([mask] * 3, 2), {}),
        (lambda mask: COLOURS[mask], {"mask_colours": "black,#f00,00ff00,blue"}),
        (lambda mask: mask + 1, {"reduce_labels": True}),
    ],
)
def test_ways_to_save_a_mask(convert, options, tmp_path):
    x, masks = scenes()
    labels = save(tmp_path / "y", map(convert, masks), "{}_Mask.PNG")
    run = measure(by_colour(), save(tmp_path / "x", x), labels=labels, **options)
    assert run.metrics == {"miou": 1, "pixel_accuracy": 1} and "mask-palettes-differ" not in codes(run)


def test_palettes_that_number_their_colours_differently_are_named(tmp_path):
    x, masks = scenes()
    images = save(tmp_path / "x", x)
    files = [with_palette(mask, COLOURS) for mask in masks[:3]] + [
        with_palette(3 - m, COLOURS[::-1]) for m in masks[3:]
    ]
    labels = save(tmp_path / "y", files)
    assert "mask-palettes-differ" in codes(measure(by_colour(), images, labels=labels))
    mended = measure(by_colour(), images, labels=labels, mask_colours="black,red,lime,blue")
    assert mended.metrics["miou"] == 1 and "mask-palettes-differ" not in codes(mended)


@pytest.mark.parametrize(
    ("convert", "name", "message"),
    [
        (lambda mask: COLOURS[mask], "{}.png", "0.png holds colours"),
        (lambda mask: mask * 50, "{}.png", "0.png holds 50, and the model's classes run from 0 to 3"),
        (lambda mask: mask.T, "{}.png", "0.png is 32x24, and its image is 24x32"),
        (lambda mask: mask, "{}.jpg", "0.jpg is a JPEG file"),
        (lambda mask: mask, "other{}.png", "No mask in .* is named like an image"),
    ],
)
def test_bad_masks_are_named(convert, name, message, tmp_path):
    x, masks = scenes()
    with pytest.raises(nncov.NncovError, match=message):
        measure(by_colour(), save(tmp_path / "x", x), labels=save(tmp_path / "y", map(convert, masks), name))


def test_missing_spare_and_larger_masks(tmp_path):
    x, masks = scenes()
    save(tmp_path / "images", [*x[:5], x[5, :20]])
    save(tmp_path / "masks", masks.repeat(2, 1).repeat(2, 2))
    (tmp_path / "masks/5.png").rename(tmp_path / "masks/9.png")
    run = measure(by_colour(), tmp_path)
    assert run.inputs == 6 and {"unlabelled-images", "masks-unused", "mask-size-differs"} <= codes(run)
    logits = by_colour()(torch.from_numpy(x[:5]).movedim(3, 1) / 255)
    assert run.metrics == library_metrics(logits, masks[:5].repeat(2, 1).repeat(2, 2))


def test_forms_of_python_data():
    x, masks = map(torch.from_numpy, scenes())
    pairs = list(zip(x.movedim(3, 1) / 255, masks, strict=True))
    dicts = torch.utils.data.DataLoader([{"image": image, "mask": mask} for image, mask in pairs], 4)
    assert measure(by_colour(), pairs).metrics["miou"] == 1
    assert measure(by_colour(), dicts, task="segmentation").metrics["miou"] == 1
    binary = (masks[:, None] > 0).float()
    assert measure(nn.Conv2d(1, 1, 1), (binary, binary)).task == "other"


def test_a_damaged_mask_can_be_skipped(tmp_path):
    x, masks = scenes()
    save(tmp_path / "images", x)
    (save(tmp_path / "masks", masks) / "2.png").write_bytes(b"damaged")
    with pytest.raises(nncov.NncovError, match=r"2\.png"):
        measure(by_colour(), tmp_path)
    run = measure(by_colour(), tmp_path, skip_unreadable=True)
    assert run.metrics["miou"] == 1 and "unlabelled-images" in codes(run)


def test_pairing_by_name(tmp_path):
    images = ["ulm/ulm_01_leftImg8bit.png", "bonn/bonn_01_leftImg8bit.png"]
    masks = ["bonn/bonn_01_gtFine_labelIds.png", "ulm/ulm_01_gtFine_labelIds.png"]
    assert pair_masks(images, masks, tmp_path) == (masks[::-1], [])
    assert pair_masks(["a/1.jpg", "b/1.jpg"], ["b/1.jpg.png"], tmp_path)[0] == [None, "b/1.jpg.png"]
    with pytest.raises(nncov.NncovError, match="several masks"):
        pair_masks(["1.jpg"], ["1.npy", "1.png"], tmp_path)


@pytest.mark.parametrize("form", ["folder", "arrays", "file", "dataset"])
def test_masks_are_cropped_with_their_images(form, tmp_path):
    x, masks = scenes()
    pictures = [(Image.fromarray(x[row]), with_palette(masks[row], COLOURS)) for row in range(len(x))]
    data = {"arrays": (x, masks), "dataset": pictures}
    save(tmp_path / "images", x), save(tmp_path / "masks", masks), np.savez(tmp_path / "set.npz", x=x, y=masks)
    run = measure(by_colour(), {**data, "folder": tmp_path, "file": tmp_path / "set.npz"}[form], image_size=24)
    assert run.metrics["miou"] == 1 and "masks-cropped" in codes(run)


def test_enlarging_in_parts_gives_the_same_classes(monkeypatch):
    scores = torch.randn(7, 5, 6, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(score_maps, "MAX_ENLARGED_VALUES", 3 * 20 * 24)
    expected = F.interpolate(scores[None], (20, 24), mode="bilinear")[0].argmax(0)
    assert np.array_equal(score_maps.classify_pixels(scores, (20, 24)), expected)


def test_outputs_with_nan_fail():
    run = measure(Wrapped(by_colour(), lambda y: y * torch.nan), scenes())
    assert run.metrics == {"miou": 0, "pixel_accuracy": 0}


def test_a_hub_segmenter_equals_its_own_post_processing(tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"depths": [1], "hidden_sizes": [8], "num_attention_heads": [1], "sr_ratios": [1], "mlp_ratios": [1]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, patch_sizes=[7], strides=[4], decoder_hidden_size=8, num_labels=3, **sizes
    )
    network = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessor(size={"height": 16, "width": 16}, do_reduce_labels=True)
    network.save_pretrained(tmp_path / "model"), processor.save_pretrained(tmp_path / "model")
    x, masks = scenes()
    run = measure(f"hf:{tmp_path / 'model'}", save(tmp_path / "x", x), labels=save(tmp_path / "y", masks))
    logits = network(**processor([Image.fromarray(image) for image in x], return_tensors="pt")).logits
    assert logits.shape[2:] == (4, 4)
    assert run.metrics == library_metrics(logits, masks.astype(int) - 1, -1)


def test_swapped_classes_fail_the_gate(tmp_path):
    files = [tmp_path / "good.nncov", tmp_path / "swapped.nncov"]
    measure(by_colour(), scenes(30), out=files[0])
    swapped = measure(by_colour((0, 2, 1, 3)), scenes(30), out=files[1])
    assert swapped.metrics["miou"] == 0.5
    assert main(["diff", str(files[0]), str(files[0]), "--max-drop", "miou=1%", "--quiet"]) == 0
    assert main(["diff", *map(str, files), "--max-drop", "1%", "--quiet"]) == 3


def test_shards_combine_to_the_whole(tmp_path):
    np.savez(tmp_path / "set.npz", **dict(zip("xy", scenes(), strict=True)))
    shards = [measure(by_colour((0, 2, 1, 3)), tmp_path / "set.npz", shard=f"{index}/2") for index in range(2)]
    assert nncov.combine(shards).metrics == {"miou": 0.5, "pixel_accuracy": pytest.approx(1 - 4 * 64 / (6 * 24 * 32))}


class FixedInPlace(nn.Module):
    """Finds nothing to the right of the twentieth column."""

    def __init__(self):
        super().__init__()
        self.layer = by_colour()

    def forward(self, x):
        return self.layer(F.pad(x[..., :20], (0, x.shape[3] - 20)))


def test_shifts_break_only_a_model_that_is_not_equivariant(tmp_path):
    options = {"mutators": "shift:most=0.5", "budget": 200, "guide": "none"}
    exact = nncov.fuzz(by_colour(), scenes(), **options)
    assert exact.evaluations > 100 and exact.seeds == 6 and exact.seeds_broken == 0
    assert nncov.fuzz(FixedInPlace(), scenes(), out=tmp_path / "found", **options).seeds_broken > 0
    again = nncov.replay(tmp_path / "found", FixedInPlace())
    assert again.still_failing == again.findings > 0
    assert nncov.replay(tmp_path / "found", by_colour()).still_failing == 0


def test_a_region_that_the_frame_cuts_is_ignored():
    mask = np.zeros((4, 10), np.int16)
    mask[1:3, 1:3], mask[1:3, 7:9] = 1, 2
    moved = move_regions(mask, Motion((1, 0, -2, 0, 1, 0), (4, 10)))
    assert moved[1].tolist() == [-1, -1, 0, 1, 1, 0, 0, 0, 0, -1]


def test_an_outline_may_move_by_a_pixel_and_a_thin_region_may_not_vanish():
    target = np.zeros((30, 30), np.int16)
    target[:, 10] = 1
    assert find_changes(target, np.roll(target, 1, 1), 1) == []
    assert find_changes(target, 0 * target, 1) == [(1, 0, 1, True)]
    invented = target.copy()
    invented[:6, 20:26] = 2
    assert find_changes(target, invented, 1) == [(0, 2, 0.04, False)]


def test_a_drawing_colours_objects_and_stripes_ignored_pixels():
    mask = np.array([[0, 1, -1]] * 3, np.int16)
    picture = np.asarray(draw_mask(Image.new("RGB", (3, 3)), mask, ["background", "cat"].__getitem__))[:240]
    assert not picture[:, :80].any()
    assert len(np.unique(picture[:, 80:160].reshape(-1, 3), axis=0)) == 1 and picture[0, 80].any()
    assert (picture[:, 160:] == 200).mean() == 0.25
