"""CoNLL files and tables of words and tags are read as people save them."""

import json

import pandas as pd
import pytest

from nncov.data.classes import Classes
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from nncov.data.tagged_table import split_words
from nncov.errors import NncovError

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SENTENCES = [
    (["Ada", "Lovelace", "left", "London", "."], ["B-PER", "I-PER", "O", "B-LOC", "O"]),
    (["#", "1", '"', "in", "NA"], ["O", "O", "O", "O", "B-LOC"]),
    (["Hello"], ["O"]),
]
EXPECTED = [(" ".join(words), tags) for words, tags in SENTENCES]


def read(data, **options):
    options = {"task": "tokens", "takes_text": True, "model_classes": Classes.from_names(TAGS, "the model")} | options
    suite = open_suite(data, ReadOptions(**options))
    (batch,) = suite.batches(None)
    targets = [None] * len(batch) if batch.targets is None else batch.targets
    return list(zip(batch.records.column(0), targets, strict=True)), suite.sources[0]


def conll(line, before="", between="\n"):
    blocks = [
        before
        + "".join(
            line.format(word=word, tag=tag, n=n) + "\n" for n, (word, tag) in enumerate(zip(*pair, strict=True), 1)
        )
        for pair in SENTENCES
    ]
    return between.join(blocks)


def json_lines(words="tokens", tags="ner_tags"):
    return "".join(json.dumps({words: pair[0], tags: pair[1]}) + "\n" for pair in SENTENCES)


FILES = {
    "two.conll": conll("{word} {tag}"),
    "eng.testb": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN B-NP {tag}"),
    "windows.txt": "\ufeff" + conll("{word}\t{tag}\t", between="\t\t\n\n").replace("\n", "\r\n"),
    "header.tsv": "Word\tTag\n" + conll("{word}\t{tag}"),
    "numbered.tsv": conll("{n}\t{word}\t{tag}\tO", before="#\thttp://example.org\n"),
    "comments.conll": conll("{word} _ _ {tag}", before="# id 17 domain=en\n"),
    "reversed.bio": conll("{tag}\t{word}"),
    "old-mac.txt": conll("{word} {tag}").replace("\n", "\r"),
    "spreadsheet.txt": conll('"{word}";"{tag}"', between=";\n").replace('"' * 3, '"' * 4),
    "hub.jsonl": json_lines(),
    "other.jsonl": json_lines("Words", "Labels"),
    "pandas.csv": pd.DataFrame(SENTENCES, columns=["tokens", "tags"]).to_csv(),
    "spaces.csv": pd.DataFrame(
        [[" ".join(x) for x in pair] for pair in SENTENCES], columns=["text", "labels"]
    ).to_csv(),
    "words.tsv": "sentence_id\tword\ttag\n"
    + "".join(
        f"{n}\t{word}\t{tag}\n".replace('"', '"' * 4)
        for n, pair in enumerate(SENTENCES)
        for word, tag in zip(*pair, strict=True)
    ),
    "words.csv": pd.DataFrame(
        [(n, word, tag) for n, pair in enumerate(SENTENCES) for word, tag in zip(*pair, strict=True)],
        columns=["Sentence #", "Word", "Tag"],
    ).to_csv(index=False),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_sentences(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read(tmp_path / name)[0] == EXPECTED


@pytest.mark.parametrize(
    "data",
    [SENTENCES, tuple(map(list, zip(*SENTENCES, strict=True))), [{"words": x, "labels": y} for x, y in SENTENCES]],
    ids=["pairs", "two lists", "dicts"],
)
def test_lists_in_python_give_the_same_sentences(data):
    assert read(data)[0] == EXPECTED


def test_conllu_leaves_out_comments_and_contractions(tmp_path):
    rows = [("1-2", "du", "_"), ("1", "de", "ADP"), ("2", "le", "DET"), ("3", "pain", "NOUN")]
    lines = "".join(f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for n, word, tag in rows)
    (tmp_path / "fr.conllu").write_text("# text = du pain\n" + lines)
    classes = Classes.from_names(["ADP", "DET", "NOUN"], "the model")
    assert read(tmp_path / "fr.conllu", model_classes=classes)[0] == [("de le pain", ["ADP", "DET", "NOUN"])]


def test_the_column_of_tags_is_stated_and_can_be_chosen(tmp_path):
    (tmp_path / "a.conll").write_text(conll("{word} {tag} B-NP"))
    rows, source = read(tmp_path / "a.conll")
    assert rows == EXPECTED
    assert [guess.message for guess in source.assumptions] == ["The column '2' holds the tags."]
    assert read(tmp_path / "a.conll", label="3", model_classes=None)[0][2] == ("Hello", ["B-NP"])


def test_running_text_is_split_into_words(tmp_path):
    (tmp_path / "traffic.txt").write_text("Ada's in the U.S., for $3.50!\nSo is Zoë.\n")
    assert read(tmp_path / "traffic.txt")[0] == [("Ada 's in the U.S. , for $ 3.50 !", None), ("So is Zoë .", None)]
    assert " ".join(split_words("I'm O'Neil - don't call Rolls-Royce.")) == "I 'm O'Neil - do n't call Rolls-Royce ."
    assert split_words("नमस्ते दिल्ली, 北京") == ["नमस्ते", "दिल्ली", ",", "北", "京"]


def test_a_word_with_a_space_stays_one_word():
    frame = pd.DataFrame({"tokens": [["New York", "", "rocks"]], "tags": [["B-LOC", "O", "O"]]})
    assert len(read(frame)[0][0][0].split(" ")) == 3


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", "Ada B-PER\nleft\nLondon B-LOC\n", "line 2 has 1 field, and most lines have 2"),
        ("a.jsonl", json_lines() + '{"tokens": ["a", "b"], "ner_tags": ["O"]}', "row 4 has 2 words and 1 tag"),
        ("a.jsonl", '{"tokens": ["a"], "ner_tags": [null]}', "needs one tag for each word"),
        ("a.jsonl", '{"text": "Ada left", "label": [[0, 3, "PER"]]}', "Convert any spans"),
        ("a.conll", "Ada B-PERSON\nleft O\n", "tags PERSON, and the model PER, LOC"),
        ("a.conll", "word O\n" * 20_001, "20,001 words, and the limit is 20,000"),
        ("a.csv", "word,tag\nAda,B-PER\n", "nothing says where its sentences end"),
        ("a.conll", "\n\n", "has no rows"),
    ],
    ids=range(8),
)
def test_bad_tags_are_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(NncovError, match=message):
        read(tmp_path / name)


def test_sentences_that_do_not_line_up_can_be_left_unscored(tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines() + '{"tokens": ["a", "b"], "ner_tags": ["O"]}')
    rows, source = read(tmp_path / "a.jsonl", skip_unreadable=True)
    assert rows == [*EXPECTED, ("a b", None)]
    assert "tags-misaligned" in [warning.code for warning in source.warnings]


def test_another_scheme_and_a_type_that_is_never_tagged_are_reported(tmp_path):
    (tmp_path / "a.conll").write_text("Ada S-PER\nleft O\n\n" * 50)
    source = read(tmp_path / "a.conll")[1]
    assert [guess.about for guess in source.assumptions] == ["tag-scheme"]
    assert [warning.code for warning in source.warnings] == ["tags-not-in-data"]
