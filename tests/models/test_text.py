"""transformers models, the zoo's LSTM and generator, and detectors."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import nncov
from tests.support import outside
from tests.support.spy import assert_same, values_of

SENTENCES = [
    "a long , winding and in the end rather moving film",
    "dull",
    "not bad at all",
    "a b c d e f g h i j k l m",
]
HUB = [outside.DISTILBERT, "hf:distilbert/distilgpt2", "hf:google-t5/t5-small"]
# The values come from the pass over the prompt, so a longer answer would only cost time.
SHORT_ANSWER = {"max_new_tokens": 1}


def alone(model, inputs, **options):
    each = [values_of(model, inputs[at : at + 1], **options) for at in range(len(inputs))]
    return {name: torch.cat([one[name] for one in each]) for name in each[0]}


@pytest.mark.parametrize("spec", ["zoo:lstm", *HUB])
def test_a_sentence_has_the_same_values_alone_and_in_a_padded_batch(spec):
    model = outside.hub_model(spec)
    for reduce in ("last", "mean"):
        together = values_of(model, SENTENCES, reduce=reduce, **SHORT_ANSWER)
        single = alone(model, SENTENCES, reduce=reduce, **SHORT_ANSWER)
        assert list(together) == list(single)
        for name, values in single.items():
            assert (together[name] - values).abs().max() <= 2e-4 * values.abs().max(), name
    assert_same(values_of(model, SENTENCES, batch_size=4, reduce=reduce, **SHORT_ANSWER), together)


def test_distilbert_on_sst2():
    model = outside.hub_model(outside.DISTILBERT)
    run = nncov.measure(model, outside.shared("data/sst2/dev.tsv"), criteria="nc")
    assert (run.table.correct.sum(), run.inputs, len(run.layers), run.warnings) == (794, 872, 38, ())
    assert run.class_name(1) == "POSITIVE" and run.table.names[1] == "unflinchingly bleak and desperate"
    named = nncov.measure(model, (["great", "awful " * 600], ["positive", "Negative"]), criteria="nc")
    assert named.accuracy == 1 and named.warnings == ("1 text truncated to 512 tokens.",)


def test_gpt2s_projections_are_measured_and_its_head_is_too_wide_for_nlc():
    model = outside.hub_model(HUB[1])
    run, seen = nncov.measure(model, ["Hello", "world"], **SHORT_ANSWER), []
    assert (len(run.layers), run.classes, run["nlc"].details["left_out"]) == (25, None, ["lm_head"])
    with model.module.transformer.h[2].mlp.c_fc.register_forward_hook(lambda _, args, out: seen.append(out)):
        model.module(torch.tensor([[15496, 995]]))
    found = values_of(model, ["Hello world"], **SHORT_ANSWER)
    torch.testing.assert_close(found["transformer.h.2.mlp.c_fc"], seen[0].mean(1))


def test_t5_takes_a_second_text_as_its_decoders_input():
    import pandas

    model, frame = outside.hub_model(HUB[2]), pandas.DataFrame({"a": SENTENCES, "b": SENTENCES[::-1]})
    together = values_of(model, frame, text="a,b", **SHORT_ANSWER)
    single = alone(model, frame, text=["a", "b"], **SHORT_ANSWER)
    assert all((together[name] - v).abs().max() <= 2e-4 * v.abs().max() for name, v in single.items())
    assert not torch.allclose(together["lm_head"], values_of(model, frame, text="a", **SHORT_ANSWER)["lm_head"])


def test_vit_with_its_own_processor():
    from transformers import AutoImageProcessor

    name, photos = "google/vit-base-patch16-224", outside.shared("data/imagenet-sample")
    model = outside.hub_model(f"hf:{name}")
    found = values_of(model, photos, limit=2, classes=photos / "classes.csv")["classifier"]
    pictures = [Image.open(file).convert("RGB") for file in sorted(photos.glob("*/*.jpg"))[:2]]
    expected = model.module(**AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")).logits
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_a_folder_whose_model_needs_its_own_code_and_other_bad_input(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(nncov.NncovError, match="needs code of its own"):
        nncov.load_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(nncov.NncovError, match="Check the name and the network"):
        nncov.load_model(f"hf:{tmp_path / 'nothing'}")
    with pytest.raises(nncov.NncovError, match="tokens"):
        nncov.attack("zoo:lstm", SENTENCES)
    with pytest.raises(nncov.NncovError, match="no tokenizer"):
        nncov.measure("zoo:digits-cnn", SENTENCES)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(nncov.NncovError, match=r"pip install '.\[text\]'"):
        nncov.load_model("hf:any")


def test_the_lstm_learns_and_reports_show_sentences(tmp_path, visit):
    rng, words = np.random.default_rng(0), ["the", "a", "film", "plot", "was", "<b>"]
    moods = [("bad", "poor"), ("good", "fine"), ("odd", "queer")]
    y = np.arange(600) % 3
    texts = [" ".join([*rng.choice(words, rng.integers(1, 6)), rng.choice(moods[label])]) for label in y]
    assert nncov.train("zoo:lstm:width=8", (texts, y), epochs=8, learning_rate=0.03, out=tmp_path / "w").accuracy > 0.95
    suite = [text for text, label in zip(texts, y, strict=True) if label < 2]
    run = nncov.measure("zoo:lstm", suite, weights=tmp_path / "w", train=texts, criteria="region")
    nncov.report(run, html=tmp_path / "page.html")
    shown = visit(tmp_path / "page.html").locator(".gap").first.locator("small").all_inner_texts()
    assert shown and all(text.endswith(moods[2]) and text in texts for text in shown)
    nncov.measure("zoo:lstm", suite, weights=tmp_path / "w", train=texts, samples=False).save(tmp_path / "run")
    assert b"film" not in (tmp_path / "run").read_bytes()


def test_the_generator_learns_its_classes_and_is_measured_without_any(digits, tmp_path):
    assert nncov.train("zoo:generator:width=4", digits[1], epochs=10, out=tmp_path / "w").accuracy is None
    generator, z, y = (
        nncov.load_model("zoo:generator", weights=tmp_path / "w"),
        torch.randn(100, 32),
        torch.arange(100) % 10,
    )
    made = torch.nn.functional.avg_pool2d(generator.module(z, y), 4)
    assert (digits[0].module(made).argmax(1) == y).float().mean() > 0.5
    np.savez(tmp_path / "latent.npz", x=z, y=y)
    runs = [nncov.measure(generator, data, train=data) for data in ((z, y), tmp_path / "latent.npz")]
    assert (
        runs[0].criteria == runs[1].criteria
        and (runs[0].classes, runs[0].accuracy, runs[0]["dsc"].value) == (None,) * 3
    )


def test_a_detector():
    from torchvision.models import detection

    sizes = {"min_size": 64, "max_size": 64, "rpn_score_thresh": 0, "rpn_post_nms_top_n_test": 9, "num_classes": 3}
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights=None, weights_backbone=None, **sizes)
    x = torch.rand(3, 3, 64, 64)
    run, together = nncov.measure(model, x, criteria="nc"), values_of(model, x)
    assert run.classes is None and {"backbone.body.0.0", "roi_heads.box_head.fc6"} <= together.keys()
    assert_same(together, alone(model, x))
