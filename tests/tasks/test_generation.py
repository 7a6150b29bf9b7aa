"""The generation task, from files of prompts and chats to metrics and findings."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nncov
from nncov.tasks.answer_changes import has_changed
from nncov.tasks.answer_matching import MATCHERS
from nncov.tasks.word_difference import draw_word_difference
from tests.support.hub_models import TEXTS, generate_one_by_one, make_language_model

TEMPLATE = (
    "<s> {% for m in messages %}{{ {'system': 'very', 'user': 'not', 'assistant': 'a'}[m.role] }} {{ m.content }} "
    "{% endfor %}{% if add_generation_prompt %}a{% endif %}"
)
QUICK = {"criteria": "nc", "max_new_tokens": 3}


def save(folder, kind, template=None, **sizes):
    module, tokenizer = make_language_model(kind, **sizes)
    tokenizer.chat_template = template
    module.get_output_embeddings().weight.data[:4] = 0  # Answers then consist of words, not of special tokens.
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return nncov.load_model(f"hf:{folder}"), lambda prompts: generate_one_by_one(module, tokenizer, prompts, 3)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama", TEMPLATE)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def user(text):
    return {"role": "user", "content": text}


def answers_of(run):
    return list(run.table.to_frame()["predicted"])


def codes(notes):
    return {getattr(note, "code", None) or note.about for note in notes}


@pytest.mark.parametrize(("kind", "penalty"), [("gpt2", None), ("gpt2", 2.0), ("t5", None), ("mamba", None)])
def test_answers_are_those_of_plain_generate(kind, penalty, tmp_path):
    model, _ = save(tmp_path, kind)
    model.module.generation_config.repetition_penalty = penalty
    expected = generate_one_by_one(model.module, model.encoder.tokenizer, TEXTS, 3)
    run = nncov.measure(model, TEXTS, **QUICK)
    assert (run.task, answers_of(run), run.metrics) == ("generation", expected, {"exact_match": None})


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_prompts_of_different_lengths_share_a_batch(kind, tmp_path):
    model, plain = save(tmp_path, kind)
    expected = plain(TEXTS)
    sizes = set()
    model.module.lm_head.register_forward_hook(lambda _, args, logits: sizes.add(len(logits)))
    assert answers_of(nncov.measure(model, TEXTS, **QUICK)) == expected and max(sizes) == len(TEXTS)


def test_neurons_are_those_of_the_prompt_whatever_is_generated(gpt2):
    model, _ = gpt2
    together = nncov.extract(model, TEXTS, layers="*.c_fc")
    for row, text in enumerate(TEXTS):
        seen = []
        with model.module.transformer.h[0].mlp.c_fc.register_forward_hook(
            lambda *call, seen=seen: seen.append(call[2])
        ):
            model.module(**model.encoder.tokenizer(text, return_tensors="pt"))
        assert together["transformer.h.0.mlp.c_fc"][row] == pytest.approx(seen[0][0].mean(0).detach().numpy(), abs=1e-4)


def test_exact_match_counts_only_the_prompts_with_an_answer(gpt2, tmp_path):
    model, plain = gpt2
    right = plain(TEXTS)
    labels = [f" {right[0]}\n", ["other", right[1]], right[2].upper(), "x", None]
    path = write(tmp_path / "eval.jsonl", [{"question": q, "answer": a} for q, a in zip(TEXTS, labels, strict=True)])
    run = nncov.measure(model, path, **QUICK)
    assert run.metrics == {"exact_match": 2 / 4} and run.table.failed.tolist() == [False, False, True, True, False]
    assert nncov.measure(model, path, match="normalised", **QUICK).metrics == {"match": 3 / 4, "exact_match": 2 / 4}
    shards = [nncov.measure(model, path, match="normalised", shard=f"{i}/2", **QUICK) for i in range(2)]
    assert nncov.combine(shards).metrics == {"match": 3 / 4, "exact_match": 2 / 4}


@pytest.mark.parametrize(
    ("match", "answer", "label", "verdict"),
    [
        ("exact", "Paris", " Paris ", True),
        ("exact", "Paris.", "Paris", False),
        ("exact", "4", 4.0, True),
        ("normalised", "paris.", "Paris", True),
        ("normalised", "-4", "4", False),
        ("normalised", "C", "C++", False),
        ("normalised", "?", "!", False),
        ("contains", "It is New  York, I think.", "new york", True),
        ("contains", "I do not know", "no", False),
        ("contains", "14, or 4.5", "4", False),
        ("contains", "It is 4.", ["four", "4"], True),
        ("contains", "首都は東京です", "東京", True),
        ("regex", "So #### 18", r"#### 18\b", True),
        ("regex", "So #### 180", r"#### 18\b", False),
    ],
)
def test_matching(match, answer, label, verdict):
    assert MATCHERS[match](answer, label) is verdict


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text("aB1.,- \nß東é?+", min_size=1).filter(str.strip))
def test_an_answer_matches_itself(text):
    assert all(MATCHERS[name](text, text) for name in ("exact", "normalised", "contains"))


def test_a_match_function_gets_the_label_as_it_came(gpt2, tmp_path):
    model, plain = gpt2
    (tmp_path / "judge.py").write_text("def short(answer, expected):\n    return len(answer) <= expected['most']\n")
    rows = [{"prompt": text, "expected": {"most": 11}} for text in TEXTS]
    run = nncov.measure(model, rows, match=f"{tmp_path}/judge.py:short", **QUICK)
    assert run.table.failed.tolist() == [len(answer) > 11 for answer in plain(TEXTS)]
    with pytest.raises(nncov.NncovError, match="Return True or False"):
        nncov.measure(model, rows, match=lambda answer, expected: 0.5, **QUICK)
    with pytest.raises(nncov.NncovError, match="neither a text nor a list"):
        nncov.measure(model, rows, **QUICK)


def test_chats_in_every_form_go_through_the_template(chat_model, tmp_path):
    model, plain = chat_model
    chats = [[{"role": "system", "content": "dull"}, user(text)] for text in TEXTS]
    right = plain(chats)
    assert right != plain([[user(text)] for text in TEXTS]), "The system message has to matter."
    forms = {
        "reply": lambda chat, a: {"messages": [*chat, {"role": "assistant", "content": a}]},
        "evals": lambda chat, a: {"input": chat, "ideal": [a]},
        "completion": lambda chat, a: {"prompt": chat, "completion": [{"role": "assistant", "content": a}]},
        "json": lambda chat, a: {"messages": json.dumps(chat), "answer": a},
        "parts": lambda chat, a: {
            "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat],
            "answer": a,
        },
        "sharegpt": lambda chat, a: {
            "conversations": [
                {"from": role, "value": text}
                for role, text in (("system", "dull"), ("human", chat[1]["content"]), ("gpt", a))
            ]
        },
    }
    for name, form in forms.items():
        run = nncov.measure(model, write(tmp_path / f"{name}.jsonl", map(form, chats, right)), **QUICK)
        assert (answers_of(run), run.metrics["exact_match"], list(run.table.names)) == (right, 1, TEXTS), name
    assert nncov.measure(model, (chats, right), **QUICK).metrics["exact_match"] == 1


def test_a_subset_of_chats_keeps_all_messages_and_answers(chat_model, tmp_path):
    rows = [{"messages": [{"role": "system", "content": "dull"}, user(text)], "answer": "film"} for text in TEXTS]
    kept = nncov.minimize(chat_model[0], rows, out=tmp_path / "few.jsonl", **QUICK).kept
    written = [json.loads(line) for line in (tmp_path / "few.jsonl").read_text().splitlines()]
    assert written == [rows[index] | {"nncov_source": index} for index in sorted(kept)]
    with pytest.raises(nncov.NncovError, match="Chats cannot be written"):
        nncov.minimize(chat_model[0], rows, out=tmp_path / "few.csv", **QUICK)


def test_rank_and_diff_go_by_confidence_and_answers(gpt2, chat_model):
    run = nncov.measure(gpt2[0], TEXTS, **QUICK)
    assert list(nncov.rank(run, by="confidence").order) == run.table.scores["confidence"].argsort().tolist()
    pairs = zip(gpt2[1](TEXTS), chat_model[1]([[user(text)] for text in TEXTS]), strict=True)
    changed = [index for index, (old, new) in enumerate(pairs) if old != new]
    assert list(nncov.diff(run, nncov.measure(chat_model[0], TEXTS, **QUICK)).to_dict()["changed"]) == changed


def test_a_plain_prompt_is_the_users_message_unless_the_template_is_off(chat_model):
    model, plain = chat_model
    run = nncov.measure(model, TEXTS, **QUICK)
    assert answers_of(run) == plain([[user(text)] for text in TEXTS]) and "chat-template" in codes(run.assumptions)
    assert answers_of(nncov.measure(model, TEXTS, chat_template="none", **QUICK)) == plain(TEXTS)


def test_without_a_template_messages_and_columns_are_joined(gpt2):
    model, plain = gpt2
    run = nncov.measure(model, [[{"role": "system", "content": "dull"}, user("good film")]], **QUICK)
    assert answers_of(run) == plain(["dull good film"]) and "chat-template" in codes(run.assumptions)
    rows = [{"instruction": "bad", "input": "plot", "output": "x"}, {"instruction": "good", "input": "", "output": "x"}]
    assert answers_of(nncov.measure(model, rows, **QUICK)) == plain(["bad plot", "good"])


def test_a_long_prompt_loses_its_start_and_leaves_room_for_the_answer(gpt2):
    model, plain = gpt2
    words = (TEXTS[3].split() * 5)[:40]
    model.encoder.tokenizer.bos_token = "<s>"
    run = nncov.measure(model, [" ".join(words)], **QUICK)
    assert answers_of(run) == plain([" ".join(words[-28:])]) and run.warnings == ("1 text truncated to 29 tokens.",)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user(" ")]}, "row 2: messages has no value"),
        ({"messages": []}, "row 2: messages has no value"),
        ({"messages": [{"content": "good"}]}, "row 2: messages, message 1 has no role"),
        ({"messages": [user("a"), {"role": "robot", "content": "a"}]}, "message 2 has the role 'robot'"),
        ({"messages": [{"role": "user"}]}, "message 1 has no content"),
        ({"messages": [{"role": "system", "content": "a"}]}, "no message from the user"),
        ({"messages": [user([{"type": "image_url"}])]}, "a part that is not text"),
        ({"messages": "[{'role': 'user'}]"}, "not valid JSON"),
        ({"messages": user("good")}, "is not a list"),
    ],
)
def test_a_malformed_chat_is_named(gpt2, tmp_path, row, message):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.measure(gpt2[0], write(tmp_path / "chats.jsonl", [{"messages": [user("good")]}, row]), **QUICK)


def test_other_bad_input(gpt2, tmp_path):
    model, _ = gpt2
    with pytest.raises(nncov.NncovError, match="chats cannot be told apart"):
        nncov.measure(model, write(tmp_path / "lists.jsonl", [[user("good")], [user("bad")]]), **QUICK)
    with pytest.raises(nncov.NncovError, match="not a regular expression"):
        nncov.measure(model, (["good"], ["("]), match="regex", **QUICK)
    with pytest.raises(nncov.NncovError, match="leaves no room for a prompt"):
        nncov.measure(model, TEXTS, max_new_tokens=32)
    with pytest.raises(nncov.NncovError, match="takes exact, normalised"):
        nncov.measure(model, TEXTS, match="fuzzy")
    assert "answers-cut-off" in codes(nncov.measure(model, (["good"], ["very " * 9]), **QUICK).warnings)


def test_tensors_and_profiles_of_plain_passes_are_measured_without_generating(gpt2, tmp_path):
    model, _ = gpt2
    assert nncov.measure(model, torch.tensor([[0, 4, 5], [0, 6, 7]]), criteria="nc").task == "other"
    options = {"profile": tmp_path / "plain.profile", "criteria": "kmnc"}
    fitted = nncov.measure(model, TEXTS, train=TEXTS[:3], task="other", **options)
    run = nncov.measure(model, TEXTS, **options)
    assert (run.task, run["kmnc"].value) == ("other", fitted["kmnc"].value)
    with pytest.raises(nncov.NncovError, match="other and generation"):
        nncov.measure(model, TEXTS, task="generation", max_new_tokens=3, **options)


def test_findings_are_changed_answers_to_whole_chats(chat_model, tmp_path):
    model, plain = chat_model
    chats = [[{"role": "system", "content": "dull"}, user(text)] for text in TEXTS]
    rows = [{"messages": chat, "expected": answer} for chat, answer in zip(chats, plain(chats), strict=True)]
    out = tmp_path / "found"
    nncov.fuzz(model, rows, budget=40, guide="none", max_new_tokens=3, out=out)
    findings = [json.loads(line) for line in (out / "findings.jsonl").read_text().splitlines()]
    assert findings and all(finding["messages"][0] == chats[0][0] for finding in findings)
    for finding, answer in zip(findings, plain([finding["messages"] for finding in findings]), strict=True):
        assert answer != rows[finding["nncov_source"]]["expected"]
    assert nncov.replay(out, model=model).still_failing == len(findings)


@pytest.mark.parametrize(
    ("original", "answer", "verdict"),
    [
        ("The answer is yes.", "The answer is no.", True),
        ("It is safe", "It is not safe", True),
        ("A", "B", True),
        ("Austria", "Australia", True),
        ("120001", "120011", True),
        ("Lisbon", "", True),
        ("Lisbon", "in lisbon.", False),
        ("Michael", "Micheal", False),
        ("a bee", "The bee", False),
        (
            "Bees make honey from nectar which they gather from flowers",
            "Honey is made by bees from nectar of many flowers",
            False,
        ),
        (
            "Bees make honey from nectar which they gather from flowers",
            "I am sorry, but I cannot help you with that",
            True,
        ),
    ],
)
def test_which_answers_have_changed(original, answer, verdict):
    assert has_changed(original, answer) is verdict


def test_the_drawing_marks_the_words_that_differ():
    drawing = draw_word_difference(
        "The cat sat on  the mat.", "the dog sat on the mat today", lambda w: w.lower().strip(".")
    )
    assert [span.text for span in drawing.expected.spans if span.is_wrong] == ["cat"]
    assert [span.text for span in drawing.predicted.spans if span.is_wrong] == ["dog", "today"]
    assert "".join(span.text for span in drawing.expected.spans) == "The cat sat on  the mat."
