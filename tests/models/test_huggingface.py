"""Models from transformers get their own preprocessing, and give the same values in any batch."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import nncov
from stress import architectures
from tests.support.hub_models import (
    DECODER_LAYERS,
    LAYERS,
    TEXTS,
    TOKEN_IDS,
    logits_one_by_one,
    make_tokenizer,
    save_text_model,
)
from tests.support.spy import values_of

VISION = LAYERS | {"image_size": 32, "patch_size": 8}
CROPPED = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8) // np.array([1, 2, 8], np.uint8)


def output_of(model, name, *args, **kwargs):
    seen = []
    with model.get_submodule(name).register_forward_hook(lambda _, __, y: seen.append(y.clone())), torch.no_grad():
        model(*args, **kwargs)
    return seen[0]


def save_vit(folder, processor):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION, num_labels=3)).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


def codes(run):
    return [warning.code for warning in run.warnings]


@pytest.mark.parametrize(
    "name", ["bart", "t5", "xlnet", "convbert", "longformer", "mixtral", "gemma2", "mamba", "timm_wrapper"]
)
def test_architecture_agrees_with_plain_inference(name):
    assert architectures.check(f"hf:{name}") == []


@pytest.mark.parametrize(
    ("pad_token", "pad_id", "template"),
    [(None, 1, "$A"), ("<pad>", 2, "$A"), (None, None, "$A"), (None, None, "$A </s>")],
    ids=["only in the config", "two pad tokens", "none", "none, and texts end in eos"],
)
def test_decoder_classifier_whose_tokenizer_lacks_its_pad_token(tmp_path, pad_token, pad_id, template):
    module, tokenizer = save_text_model(tmp_path, "gpt2", make_tokenizer(pad_token, template), pad_token_id=pad_id)
    logits = logits_one_by_one(module, tokenizer, TEXTS)
    model = nncov.load_model(f"hf:{tmp_path}")
    assert model.encoder.may_pad
    assert architectures.predicts(nncov.measure(model, TEXTS, criteria="nc", batch_size=5), logits)

    pipeline = transformers.pipeline("text-classification", model=module, tokenizer=tokenizer, device="cpu")
    assert architectures.predicts(nncov.measure(pipeline, TEXTS, criteria="nc"), logits)
    assert (module.config.pad_token_id, tokenizer.pad_token) == (pad_id, pad_token)


@pytest.mark.parametrize(("kind", "limit"), [("bert", 12), ("roberta", 10), ("mpnet", 10)])
def test_texts_are_cut_to_the_positions_that_the_model_can_use(tmp_path, kind, limit):
    module, tokenizer = save_text_model(tmp_path, kind, max_position_embeddings=12)
    texts = ["good film " * 20, "bad"]
    run = nncov.measure(f"hf:{tmp_path}", texts, criteria="nc")
    assert architectures.predicts(run, logits_one_by_one(module, tokenizer, texts, truncation=True, max_length=limit))
    assert f"1 text truncated to {limit} tokens." in run.warnings


def test_half_precision_is_widened_whether_or_not_there_is_a_gpu(tmp_path, monkeypatch):
    save_text_model(tmp_path, "bert")[0].half().save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert nncov.load_model(f"hf:{tmp_path}").module.dtype == torch.float32


def test_a_multi_label_classifier_has_no_single_class(tmp_path):
    save_text_model(tmp_path, "bert", num_labels=3, problem_type="multi_label_classification")
    run = nncov.measure(f"hf:{tmp_path}", TEXTS, criteria="nc")
    assert (run.task, run.classes, run.metrics) == ("multilabel", None, {"f1": None, "f1_macro": None})
    assert (run.table.scores["confidence"] >= 0.5).all()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("MobileViT", CROPPED | {"size": {"shortest_edge": 32}}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("ViT", {"size": {"height": 32, "width": 32}, "do_rescale": False}),
    ],
)
@pytest.mark.parametrize("side", [32, 50])
def test_the_image_processor_runs_on_arrays_of_any_size(tmp_path, family, settings, side):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    module = save_vit(tmp_path, processor)
    x = pixels(3, side, side, 3)
    expected = module(**processor(list(x), return_tensors="pt")).logits.detach()
    torch.testing.assert_close(values_of(f"hf:{tmp_path}", x)["classifier"], expected, atol=1e-4, rtol=1e-3)


def test_an_attack_sees_the_model_that_measure_sees(tmp_path):
    processor = transformers.MobileViTImageProcessor(**CROPPED)
    module = save_vit(tmp_path, processor)
    x = pixels(8, 40, 40, 3)
    logits = module(**processor(list(x), return_tensors="pt")).logits.detach()
    module.classifier.bias.data -= logits.mean(0)  # Any change in the preprocessing then changes some class.
    module.save_pretrained(tmp_path)
    y = (logits - logits.mean(0)).argmax(1).numpy()
    assert nncov.attack(f"hf:{tmp_path}", (x, y), attacks="fgsm").correct == 8


def test_the_result_says_which_preprocessing_did_not_run(tmp_path):
    module = save_vit(tmp_path, transformers.CLIPImageProcessor(**CROPPED))
    model = nncov.load_model(f"hf:{tmp_path}")
    x = pixels(3, 32, 32, 3)
    assert codes(nncov.measure(model, x, criteria="nc")) == ["processor-not-run"]
    assert codes(nncov.measure(module, x, criteria="nc")) == ["processor-not-run"]
    assert not nncov.measure(model, x, criteria="nc", image_size=32).warnings
    assert not nncov.measure(model, [Image.fromarray(image) for image in x], criteria="nc").warnings
    resized = nncov.measure(model, pixels(3, 40, 50, 3), criteria="nc")
    assert not resized.warnings
    assert "Images of 40x50 were resized to 32x32." in [assumption.message for assumption in resized.assumptions]


def test_clip_takes_images_or_texts(tmp_path):
    text_config = LAYERS | TOKEN_IDS | {"max_position_embeddings": 16}
    module = transformers.CLIPModel(transformers.CLIPConfig(vision_config=VISION, text_config=text_config)).eval()
    processor = transformers.CLIPImageProcessor(**CROPPED)
    tokenizer = make_tokenizer()
    for part in (module, processor, tokenizer):
        part.save_pretrained(tmp_path)
    model = nncov.load_model(f"hf:{tmp_path}")
    assert model.encoder.max_length == 16
    x = pixels(3, 40, 50, 3)
    images = processor(list(x), return_tensors="pt")
    inputs = [images | tokenizer(text, return_tensors="pt") for text in TEXTS]
    expected = output_of(module, "visual_projection", **inputs[0])
    torch.testing.assert_close(values_of(model, x)["visual_projection"], expected, atol=1e-4, rtol=1e-3)
    expected = torch.cat([output_of(module, "text_projection", **one) for one in inputs])
    torch.testing.assert_close(values_of(model, TEXTS)["text_projection"], expected, atol=1e-4, rtol=1e-3)


def test_the_feature_extractor_runs_on_waveforms(tmp_path):
    convolutions = {"conv_dim": [8], "conv_kernel": [10], "conv_stride": [5], "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(**LAYERS, **convolutions)
    module = transformers.Wav2Vec2ForSequenceClassification(config).eval()
    module.save_pretrained(tmp_path)
    x = 0.1 * torch.rand(3, 200)
    assert "processor-not-run" in codes(nncov.measure(f"hf:{tmp_path}", x, criteria="nc"))
    transformers.Wav2Vec2FeatureExtractor(do_normalize=True).save_pretrained(tmp_path)
    layer = "wav2vec2.feature_extractor.conv_layers.0.conv"
    normalised = (x - x.mean(1, keepdim=True)) / x.std(1, correction=0, keepdim=True)
    values = values_of(f"hf:{tmp_path}", x, layers=layer, reduce="max")[layer]
    torch.testing.assert_close(values, output_of(module, layer, normalised).amax(2), atol=1e-3, rtol=1e-3)


def test_sizes_under_text_config(tmp_path):
    text_config = DECODER_LAYERS | TOKEN_IDS | {"pad_token_id": 3, "max_position_embeddings": 8}
    config = transformers.Gemma3Config(text_config=text_config, vision_config=VISION, mm_tokens_per_image=4)
    module = transformers.Gemma3ForSequenceClassification(config).eval()
    tokenizer = make_tokenizer()
    module.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    run = nncov.measure(f"hf:{tmp_path}", TEXTS, criteria="nc")
    assert architectures.predicts(run, logits_one_by_one(module, tokenizer, TEXTS, truncation=True, max_length=8))
    assert "1 text truncated to 8 tokens." in run.warnings
