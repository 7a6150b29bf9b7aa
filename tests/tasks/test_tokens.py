"""Taggers are scored as seqeval scores them, and their tags stay lined up with the words."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import f1_score, precision_score, recall_score
from seqeval.metrics.sequence_labeling import get_entities
from torch import nn

import nncov
from nncov.data.tags import Entity, find_entities
from nncov.tasks.entity_changes import compare_entities, make_target
from nncov.tasks.tokens import EntityMatch, judge_entities
from tests.support.hub_models import save_text_model

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
WORDS = ["ada", "met", "bobbie", "in", "london", "cambridge", "yesterday", "."]
LETTERS = "abcdefghijklmnopqrstuvwxyz."


def make_tokenizer():
    """Return a tokenizer that splits most words into letters."""
    import tokenizers
    import transformers

    pieces = ["<s>", "<pad>", "</s>", "<unk>", "ada", "met", "lon", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="<unk>"))
    core.normalizer = tokenizers.normalizers.BertNormalizer()
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", pad_token="<pad>", model_input_names=["input_ids", "attention_mask"]
    )


@torch.no_grad()
def tag_plainly(model, tokenizer, words):
    inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    classes = model(**inputs).logits[0].argmax(1).tolist()
    return [TAGS[classes[inputs.word_ids().index(word)]] for word in range(len(words))]


def write_conll(path, sentences, tags):
    blocks = ["".join(f"{w} {t}\n" for w, t in zip(*pair, strict=True)) for pair in zip(sentences, tags, strict=True)]
    path.write_text("\n".join(blocks))
    return path


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """A random tagger, some sentences, its tags for them, and labels that differ from those in a tenth of the words."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("tagger")
    tokenizer = make_tokenizer()
    settings = {"vocab_size": len(tokenizer), "id2label": dict(enumerate(TAGS)), "max_position_embeddings": 64}
    model, _ = save_text_model(
        folder, "bert", tokenizer, "AutoModelForTokenClassification", initializer_range=1.0, **settings
    )
    random = np.random.default_rng(0)
    sentences = [random.choice(WORDS, random.integers(1, 7)).tolist() for _ in range(40)]
    predicted = [tag_plainly(model, tokenizer, words) for words in sentences]
    labels = [[str(random.choice(TAGS)) if random.random() < 0.1 else tag for tag in tags] for tags in predicted]
    return nncov.load_model(f"hf:{folder}"), sentences, predicted, labels, tokenizer


def measure(model, data, **options):
    return nncov.measure(model, data, criteria=["nc"], **options)


def codes(run):
    return [warning.code for warning in run.warnings]


@given(st.lists(st.sampled_from(["O", *(f"{place}-{name}" for place in "BIES" for name in ("PER", "A-B"))])))
def test_entities_are_those_of_seqeval(tags):
    assert [(name, start, stop - 1) for name, start, stop in find_entities(tags)] == get_entities(tags)


@pytest.mark.parametrize(
    "tags", ["B-X I-X O B-Y", "I-X I-X O I-Y", "B-X L-X O U-Y", "X X O Y", "X-B X-E O Y-S", "b_X i_X o b_Y"]
)
def test_all_schemes_give_the_same_entities(tags):
    assert find_entities(tags.split()) == [("X", 0, 2), ("Y", 3, 4)]


def test_errors_are_sorted_by_kind():
    expected = [Entity("A", 0, 1), Entity("A", 1, 2), Entity("A", 2, 4), Entity("A", 5, 6)]
    predicted = [Entity("A", 0, 1), Entity("B", 1, 2), Entity("A", 3, 4), Entity("A", 7, 8)]
    names = ["RIGHT", "WRONG_TYPE", "WRONG_WORDS", "MISSED", "MISPLACED", "MISPLACED", "INVENTED"]
    assert [verdict for _, verdict in judge_entities(expected, predicted)] == [EntityMatch[name] for name in names]


@pytest.mark.parametrize("batch_size", [None, 1])
def test_metrics_are_those_of_seqeval(tagger, tmp_path, batch_size):
    model, sentences, predicted, labels, _ = tagger
    run = measure(model, write_conll(tmp_path / "test.conll", sentences, labels), batch_size=batch_size)
    scores = {"f1": f1_score, "precision": precision_score, "recall": recall_score}
    assert run.task == "tokens"
    assert run.metrics == pytest.approx({name: score(labels, predicted) for name, score in scores.items()})
    assert 0.5 < run.metrics["f1"] < 1
    assert not run.warnings


def test_shards_combine_to_the_whole(tagger, tmp_path):
    model, sentences, predicted, labels, _ = tagger
    path = write_conll(tmp_path / "test.conll", sentences, labels)
    for index in range(2):
        measure(model, path, shard=(index, 2), out=tmp_path / f"{index}.nncov")
    run = nncov.combine([tmp_path / "0.nncov", tmp_path / "1.nncov"])
    assert run.metrics["f1"] == pytest.approx(f1_score(labels, predicted))


def test_numbered_tags_follow_their_own_names(tagger, tmp_path):
    import datasets

    model, sentences, predicted, labels, _ = tagger
    order = TAGS[::-1]
    numbers = [[order.index(tag) for tag in tags] for tags in labels]
    features = {
        "tokens": datasets.Sequence(datasets.Value("string")),
        "ner_tags": datasets.Sequence(datasets.ClassLabel(names=order)),
    }
    dataset = datasets.Dataset.from_dict({"tokens": sentences, "ner_tags": numbers}, datasets.Features(features))
    dataset.to_parquet(tmp_path / "test.parquet")
    dataset.to_json(tmp_path / "test.jsonl")
    expected = pytest.approx(f1_score(labels, predicted))
    for data in (dataset, dataset.to_iterable_dataset(), tmp_path / "test.parquet"):
        assert measure(model, data).metrics["f1"] == expected
    assert measure(model, tmp_path / "test.jsonl", classes=order).metrics["f1"] == expected
    assert "class-order" in [guess.about for guess in measure(model, tmp_path / "test.jsonl").assumptions]


def test_tokenized_data_is_scored_where_its_labels_are_not_ignored(tagger):
    import datasets

    model, sentences, predicted, labels, tokenizer = tagger
    rows = []
    for words, tags in zip(sentences, labels, strict=True):
        tokens = tokenizer(words, is_split_into_words=True)
        ids = tokens.word_ids()
        numbers = [
            -100 if word is None or ids.index(word) < i else TAGS.index(tags[word]) for i, word in enumerate(ids)
        ]
        rows.append({**tokens, "labels": numbers})
    assert measure(model, datasets.Dataset.from_list(rows)).metrics["f1"] == pytest.approx(f1_score(labels, predicted))


def test_a_type_that_the_model_lacks_is_missed_and_can_be_renamed(tagger, tmp_path):
    model, sentences, predicted, labels, _ = tagger
    renamed = [[tag.replace("LOC", "GPE") for tag in tags] for tags in labels]
    path = write_conll(tmp_path / "test.conll", sentences, [[tag.replace("PER", "per") for tag in x] for x in renamed])
    run = measure(model, path)
    assert codes(run) == ["tags-unknown"]
    assert run.metrics["f1"] == pytest.approx(f1_score(renamed, predicted))
    run = measure(model, path, classes=[tag.replace("LOC", "GPE") for tag in TAGS])
    assert run.metrics["f1"] == pytest.approx(f1_score(labels, predicted))


def test_every_word_of_a_long_sentence_is_tagged(tagger, tmp_path):
    _, _, _, _, tokenizer = tagger
    settings = {"vocab_size": len(tokenizer), "id2label": dict(enumerate(TAGS)), "max_position_embeddings": 32}
    module, _ = save_text_model(
        tmp_path, "bert", tokenizer, "AutoModelForTokenClassification", num_hidden_layers=0, **settings
    )
    # Without positions or attention, a word's tag does not depend on the window.
    nn.init.zeros_(module.bert.embeddings.position_embeddings.weight)
    module.save_pretrained(tmp_path)
    words = np.random.default_rng(1).choice(WORDS, 90).tolist()
    tags = [tag_plainly(module, tokenizer, [word])[0] for word in words]
    labels = [*tags[:-1], "B-PER" if tags[-1] == "O" else "O"]
    run = measure(f"hf:{tmp_path}", write_conll(tmp_path / "long.conll", [words], [labels]))
    assert run.metrics["f1"] == pytest.approx(f1_score([labels], [tags]))
    assert run.metrics["f1"] < 1
    assert "sentences-too-long" in codes(run)


class Lookup(nn.Module):
    """Tags "ada" as a person and "london" as a place, and nothing else."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight.data = 9 * torch.eye(5)[:, [0, 1, 3]]

    def forward(self, ids):
        return self.head(nn.functional.one_hot(ids.long(), 3).float())


def encode(texts):
    rows = [torch.tensor([{"ada": 1, "london": 2}.get(word, 0) for word in text.split()]) for text in texts]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def test_a_users_own_tagger_is_recognised_by_its_labels(tmp_path):
    path = write_conll(
        tmp_path / "a.conll", [["ada", "met", "bobbie"], ["london"]], [["B-PER", "O", "B-PER"], ["B-LOC"]]
    )
    run = measure(Lookup(), path, encode=encode, classes=TAGS)
    assert run.metrics == pytest.approx({"f1": 0.8, "precision": 1, "recall": 2 / 3})
    with pytest.raises(nncov.NncovError, match="outputs have no names"):
        measure(Lookup(), path, encode=encode)
    with pytest.raises(nncov.NncovError, match="2 tokens for the 3 words"):
        measure(Lookup(), path, encode=lambda texts: encode(texts)[:, :2], classes=TAGS)


def test_the_fuzzer_finds_a_misspelt_place_and_replays_it(tmp_path):
    sentences = [["ada", "visited", "london"], ["ada", "answered", "bobbie"]]
    path = write_conll(tmp_path / "a.conll", sentences, [["B-PER", "O", "B-LOC"], ["B-PER", "O", "B-PER"]])
    options = {"encode": encode, "classes": TAGS}
    campaign = nncov.fuzz(Lookup(), path, budget=200, out=tmp_path / "found", **options)
    assert campaign.seeds_broken == 1
    rows = [json.loads(line) for line in (tmp_path / "found/findings.jsonl").read_text().splitlines()]
    assert rows
    assert all("london" not in row["tokens"] and row["tokens"].startswith("ada visited") for row in rows)
    assert nncov.replay(tmp_path / "found", Lookup(), **options).still_failing == len(rows)
    assert measure(Lookup(), tmp_path / "found", **options).metrics["recall"] == 0.5


def tagged(text, tags, confidence=1.0):
    return {"words": text.split(), "tags": tags.split(), "confidence": np.full(len(text.split()), confidence)}


def test_a_target_keeps_only_what_the_model_got_right():
    label = tagged("a b c d e", "B-X I-X O B-Y O")
    target = make_target(label, tagged("a b c d e", "I-X I-X O O B-Y"), are_plain=False)
    assert target["tags"] == ["B-X", "I-X", "O", None, None]
    assert make_target(label, tagged("a b c d e", "O O O O O"), are_plain=False) is None


@pytest.mark.parametrize(
    ("mutant", "failures"),
    [
        (tagged("well , Ada left", "O O B-PER O"), []),
        (tagged("well Ada left .", "O B-PER O B-LOC"), []),
        (tagged("well Ada left", "O O O"), ["missed 'Ada' as PER"]),
        (tagged("well Ada left", "O O O", confidence=0.6), []),
        (tagged("well , Adda left", "O O B-LOC O"), ["tagged 'Adda' as LOC, and not 'Adda' as PER"]),
        (tagged("well , Ada lfet", "O O B-PER B-LOC"), ["tagged 'lfet' as LOC, which is no entity"]),
    ],
)
def test_tags_follow_their_words_through_a_mutation(mutant, failures):
    change = compare_entities(tagged("well , Ada left", "O O B-PER O"), mutant, are_plain=False)
    assert list(change.failures.values()) == failures
    assert (change.margin > 0) == (not failures)
