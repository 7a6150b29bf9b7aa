"""One class has one index in the model, the training data, the profile and every test source."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import nncov
from nncov.data.classes import Classes, normalise_class_name, read_classes
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from tests.support.awkward import small_cnn

LEVELS = ["low", "medium", "high"]


@pytest.fixture(autouse=True)
def fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def identity(classes=3):
    """Make a model that predicts the position of the 1 in a one-hot input."""
    model = nn.Linear(classes, classes, bias=False)
    model.weight.data = torch.eye(classes)
    return model


def one_hot(indices, classes=3):
    return torch.eye(classes)[list(indices)]


def table(indices, labels, classes=3):
    return pd.DataFrame(one_hot(indices, classes).numpy(), columns=list("abc")[:classes]).assign(label=labels)


def measure(model, data, **options):
    return nncov.measure(model, data, criteria="nc", **options)


def labels_of(model, data, **options):
    return measure(model, data, **options).table.label.tolist()


def codes(result):
    return [warning.code for warning in result.warnings]


def guesses(result, about):
    return [assumption.message for assumption in result.assumptions if assumption.about == about]


def folders(root, *names):
    for name in names:
        Path(root, name).mkdir(parents=True)
        Image.new("RGB", (6, 6)).save(Path(root, name, "0.png"))
    return root


@pytest.fixture(params=["train", "profile"])
def reference(request):
    """Give training data either directly, or as a profile that has been saved."""

    def options(model, train, **settings):
        if request.param == "train":
            return {"train": train, **settings}
        nncov.fit(model, train, **settings).save("model.profile")
        return {"profile": "model.profile", **settings}

    return options


class Samples(Dataset):
    """This Dataset shows its labels only as they are read."""

    def __init__(self, x, y, **attributes):
        self.pairs = list(zip(x, y, strict=True))
        vars(self).update(attributes)

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, row):
        return self.pairs[row]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["cat", "Dog", "E\u0301LAN"], [0, 1, 2]), (["élan"], [2]), (["dog", "élan"], [1, 2])],
    ids=["case and Unicode form", "one class", "two classes"],
)
def test_names_are_numbered_as_in_training(reference, names, expected):
    options = reference(identity(), table(range(3), ["cat", "dog", "élan"]))
    run = measure(identity(), table(expected, names), **options)
    assert run.table.label.tolist() == expected and run.class_names == {0: "cat", 1: "dog", 2: "élan"}
    assert "alphabetical" in guesses(run, "class-order")[0]
    assert labels_of(identity(), Samples(one_hot(expected), names), **options) == expected


def test_a_folder_that_training_lacks_is_named(reference):
    model = small_cnn(classes=3)
    run = measure(model, folders("test", "dog", "eel", "fox"), **reference(model, folders("a", "cat", "dog", "eel")))
    assert run.table.label.tolist() == [1, 2, -1] and "'fox'" in run.warnings[codes(run).index("unknown-classes")]


def test_training_data_that_lacks_a_class_gives_no_order(reference):
    options = reference(identity(), table([0, 2], ["cat", "eel"]))
    assert labels_of(identity(), table(range(3), ["cat", "dog", "eel"]), **options) == [0, 1, 2]
    assert measure(identity(), table([2], ["eel"]), **options).accuracy is None


def test_all_sources_and_shards_of_a_suite_agree():
    table([2, 0], ["eel", "cat"]).to_csv("a.csv", index=False)
    table([1, 0], ["dog", "Cat"]).to_csv("b.csv", index=False)
    assert labels_of(identity(), ["a.csv", "b.csv"]) == [2, 0, 1, 0]
    assert labels_of(identity(), ["a.csv", "b.csv"], shard="0/2") == [2, 1]


def test_names_that_differ_in_case_are_classes_if_the_model_has_as_many():
    assert labels_of(identity(), table(range(3), ["A", "a", "b"])) == [0, 1, 2]


def test_other_commands_follow_the_training_data(reference):
    options = reference(identity(), table(range(3), ["cat", "dog", "eel"]))
    ranking = nncov.rank(identity(), table([2, 1], ["eel", "eel"]), **options)
    assert "labels-ignored" not in codes(ranking)
    model = identity().eval()
    with nncov.record(model, criteria="nc", **options) as recorder:
        model(one_hot([2, 1]))
        recorder.label(["Eel", "dog"])
    assert recorder.run.accuracy == 1


FORMS = {
    "arrays": lambda x, y: (x, np.array(y)),
    "floats": lambda x, y: (x, np.array(y, float)),
    "table": lambda x, y: pd.DataFrame(x.numpy()).assign(label=y),
    "samples": lambda x, y: list(zip(x, y, strict=True)),
    "loader": lambda x, y: DataLoader(TensorDataset(x, torch.tensor(y)), batch_size=1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("classes", "stored", "expected"),
    [
        (2, [-1, 1, 1], [0, 1, 1]),
        (2, [-1, 0, 1], [-1, 0, 1]),
        (3, [-1, 1, 1], [-1, 1, 1]),
        (3, [1, 3, 2], [0, 2, 1]),
        (3, [1, 2, 2], [1, 2, 2]),
        (2, [4, 2, 2], [1, 0, 0]),
        (2, [True, False, True], [1, 0, 1]),
    ],
)
def test_numbers_that_are_no_indices(form, classes, stored, expected):
    run = measure(identity(classes), FORMS[form](torch.rand(3, classes), stored))
    assert run.table.label.tolist() == expected
    assert stored == expected or guesses(run, "class-order")


def test_signs_for_a_model_with_one_score():
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1)
    assert measure(model, (torch.tensor([[-2.0], [3], [1], [1]]), [-1, 1, 1, -1])).accuracy == 0.75


def test_numbers_follow_the_training_data_and_the_users_list(reference):
    options = reference(identity(), (one_hot(range(3)), [1, 2, 3]))
    assert labels_of(identity(), (one_hot([0, 1]), [1, 2]), **options) == [0, 1]
    assert labels_of(identity(), Samples(one_hot([0, 1]), [1, 2]), **options) == [0, 1]
    assert labels_of(identity(), (one_hot([0, 1]), [1, 2]), classes=np.array([1, 2, 3])) == [0, 1]
    assert labels_of(identity(2), (one_hot([0, 1], 2), [-1, 1]), classes=[0, 1]) == [-1, 1]
    run = measure(identity(2), (one_hot([0, 1], 2), [-1, 1]), **reference(identity(2), (torch.eye(2), [0, 1])))
    assert run.table.label.tolist() == [-1, 1] and "class-numbers-differ" in codes(run)


def test_a_stream_that_turns_out_to_count_from_one_is_refused():
    data = Samples(one_hot(range(3)), [1, 2, 3])
    with pytest.raises(nncov.NncovError, match=r"classes=.*\[1, 2, 3\] or \[0, 1, 2\]"):
        measure(identity(), data)
    assert measure(identity(), data, classes=[1, 2, 3]).accuracy == 1


def test_numbered_folders():
    assert labels_of(small_cnn(classes=3), folders("three", "1", "2", "3")) == [0, 1, 2]
    with pytest.raises(nncov.NncovError, match="1, 10, 2"):
        measure(small_cnn(classes=10), folders("ten", *map(str, range(1, 11))))


def test_a_subset_keeps_its_class_indices():
    train = (one_hot(range(3)), [1, 2, 3])
    np.savez("subset.npz", x=one_hot([1, 2]), y=[1, 2], source=[1, 2])
    assert measure(identity(), "subset.npz", train=train).accuracy == 1


@pytest.mark.parametrize(
    ("model_classes", "stored", "expected"),
    [
        (read_classes([7, 3, 5]), [3, 7], [1, 0]),
        (read_classes([1, 2, 3]), [1, 2], [0, 1]),
        (Classes.from_names(["1", "2", "3"], "stars"), [0, 2], [0, 2]),
        (Classes.from_names(["True", "False"], "model"), [True, False], [0, 1]),
        (Classes.from_names(["dog", "cat", "eel"], "model"), ["Cat", "fox"], [1, -1]),
    ],
)
def test_the_models_own_classes(model_classes, stored, expected):
    suite = open_suite((torch.rand(2, 3), stored), ReadOptions(model_classes=model_classes))
    assert next(suite.batches(None)).labels.tolist() == expected


@pytest.mark.parametrize("form", ["column", "frame", "array", "labels"])
def test_categories_give_the_order(form):
    y = pd.Series(pd.Categorical(["high", "low", None], LEVELS))
    x = table([2, 0, 1], y).drop(columns="label")
    data = {"column": x.assign(label=y), "frame": (x, y), "array": (x.to_numpy(), y), "labels": x.to_numpy()}[form]
    run = measure(identity(), data, labels=y if form == "labels" else None)
    assert run.table.label.tolist() == [2, 0, -1] and run.class_names == dict(enumerate(LEVELS))


def test_a_class_label_in_parquet_orders_the_names_of_other_files(reference):
    arrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    features = {"info": {"features": {"label": {"names": LEVELS, "_type": "ClassLabel"}}}}
    rows = arrow.Table.from_pandas(table([0, 1], [0, 1])).replace_schema_metadata({"huggingface": json.dumps(features)})
    parquet.write_table(rows, "train.parquet")
    assert labels_of(identity(), table([2], ["high"]), **reference(identity(), "train.parquet")) == [2]
    assert labels_of(identity(), "train.parquet", classes=["high", "low", "medium"]) == [1, 2]


def test_a_datasets_classes():
    data = Samples(one_hot([2, 0]), [2, 0], classes=LEVELS)
    assert measure(identity(), DataLoader(data)).class_names == dict(enumerate(LEVELS))
    assert labels_of(identity(), data, classes=LEVELS[::-1]) == [0, 2]
    assert labels_of(identity(), data, classes=["S", "M", "L"]) == [2, 0]


def test_an_image_folder_dataset_inside_wrappers():
    vision = pytest.importorskip("torchvision")
    model = small_cnn(classes=3)
    dataset = vision.datasets.ImageFolder(folders("test", "dog", "eel"), vision.transforms.ToTensor())
    run = measure(model, DataLoader(Subset(dataset, [1, 0])), train=folders("train", "cat", "dog", "eel"))
    assert run.table.label.tolist() == [2, 1] and list(run.table.names) == ["eel/0.png", "dog/0.png"]
    assert "class-count-differs" in codes(measure(model, dataset))


@pytest.mark.parametrize("row", [[7, 2, 1], [0.66, 0.22, 0.11]])
def test_the_largest_of_a_row_is_the_class(row):
    y = np.array([np.roll(row, shift) for shift in range(3)])
    for data in [(one_hot(range(3)), y), (one_hot(range(3)), y.tolist()), table(range(3), y.tolist())]:
        run = measure(identity(), data)
        assert run.accuracy == 1 and guesses(run, "labels")


def test_unequal_counts_are_votes_only_for_a_classifier():
    data = (one_hot(range(3)), np.array([[5, 1, 0], [0, 3, 1], [2, 2, 0]]))
    assert codes(measure(identity(), data)) == ["labels-unused"]
    assert labels_of(identity(), data, task="classification") == [0, 1, -1]


def test_labels_in_memory():
    x = one_hot(range(3))
    np.save("inputs.npy", x.numpy())
    names = ["cat", "dog", "eel"]
    for y in (np.arange(3), [0, 1, 2], names, pd.Series(names), torch.arange(3), pd.DataFrame({"label": [0, 1, 2]})):
        for data in ("inputs.npy", x, TensorDataset(x), pd.DataFrame(x.numpy())):
            assert measure(identity(), data, labels=y).accuracy == 1
        assert measure(identity(), (x.numpy(), y)).accuracy == 1
    assert measure(identity(), ["inputs.npy"] * 2, labels=[np.arange(3), [0, 0, 0]]).accuracy == 4 / 6


def test_a_broken_link_is_named():
    Path(folders("test", "cat", "dog"), "fox").symlink_to("unmounted", target_is_directory=True)
    run = measure(small_cnn(classes=3), "test", classes=["cat", "dog", "fox"])
    assert codes(run) == ["broken-links"] and "fox" in run.warnings[0]


def test_a_limit_names_the_classes_that_it_leaves_out():
    run = measure(small_cnn(classes=3), folders("test", "cat", "dog", "eel"), limit=1)
    assert codes(run) == ["limit-leaves-out-classes"] and "dog, eel" in run.warnings[0]
    assert not measure(identity(), (one_hot([0, 1, 0]), [0, 1, 0]), limit=2).warnings


@pytest.mark.parametrize("batch_size", [None, 1, 2, 3])
def test_detection_samples_are_counted_by_image(batch_size):
    data = [(torch.rand(3, 6, 6), {"boxes": torch.rand(n, 4), "labels": torch.ones(n)}) for n in (1, 2, 2, 3)]
    if batch_size:
        data = DataLoader(data, batch_size, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))
    run = measure(small_cnn(), data)
    assert run.inputs == 4 and "labels-unused" in codes(run)


def test_unused_labels_are_reported():
    assert codes(measure(identity(), (one_hot([0, 1]), [0, 1]), task="other")) == ["labels-unused"]
    frame = table([0, 1], [0, 1]).rename(columns={"label": "truth"})
    assert "truth" in measure(identity(), frame, columns="a,b,c").warnings[0]
    assert not measure(identity(), frame, columns="a,b,c", label="none").warnings
    assert guesses(measure(identity(), frame.rename(columns={"truth": "y"})), "label-column")


def test_titles_order_the_columns_for_an_encoder(reference):
    train = table(range(3), [0, 1, 2])
    options = reference(identity(), train, encode=pd.DataFrame.to_numpy)
    assert measure(identity(), train[["c", "label", "a", "b"]], **options).accuracy == 1


def test_searchers_and_training_share_the_mapping(reference):
    model = small_cnn(classes=3).eval()
    images = torch.rand(6, 3, 6, 6)
    predicted = model(images).argmax(1).numpy()
    names = np.array(["cat", "dog", "eel"])
    options = reference(model, (images, names[[0, 1, 2] * 2]))
    campaign = nncov.fuzz(model, (images, np.char.upper(names[predicted])), budget=8, out="findings", **options)
    assert "labels-ignored" not in codes(campaign) and campaign.class_names == dict(enumerate(names))
    x = one_hot([0, 1, 2] * 2)
    assert nncov.attack(identity(), (x, [1, 2, 3] * 2), attacks="fgsm").correct == 6
    trained = nncov.train(identity(), (x, names[[0, 1, 2] * 2]), test=(x[1:3], ["dog", "Eel"]), epochs=1)
    assert trained.accuracy == 1


@pytest.mark.parametrize(
    ("names", "stray"),
    [(["Zebra", "ant", "bee"], "Ant"), (["Zebra", "zorse", "élan"], "e\u0301lan"), (["a_z", "ab", "b"], "A Z")],
)
def test_one_label_in_another_spelling_leaves_the_order(names, stray):
    labels = names * 2
    labels[[normalise_class_name(name) for name in names].index(normalise_class_name(stray))] = stray
    assert labels_of(identity(), table([0, 1, 2] * 2, labels)) == [0, 1, 2] * 2


def test_two_unicode_forms_are_never_two_classes():
    run = measure(identity(), table([0, 1, 1], ["cat", "élan", "e\u0301lan"]))
    assert "labels-ignored" in codes(run)


def test_categories_order_numbers_that_are_no_indices(reference):
    frame = table([0, 1, 2], pd.Categorical([30, 20, 10], [30, 20, 10]))
    assert labels_of(identity(), frame) == [0, 1, 2]
    assert labels_of(identity(), (one_hot([0, 1, 2]), frame["label"])) == [0, 1, 2]
    assert labels_of(identity(), table([2], [10]), **reference(identity(), frame)) == [2]
    assert labels_of(identity(), table([2, 1, 0], pd.Categorical([2, 1, 0], [2, 1, 0]))) == [2, 1, 0]


def test_the_parts_of_a_concat_dataset_are_matched_by_name(reference):
    torchvision = pytest.importorskip("torchvision")
    model = nn.Sequential(nn.Conv2d(3, 3, 6), nn.Flatten())
    complete, partial = (
        torchvision.datasets.ImageFolder(root, torchvision.transforms.ToTensor())
        for root in (folders("complete", "cat", "dog", "fox"), folders("partial", "dog", "fox"))
    )
    assert measure(model, complete + complete).class_names == {0: "cat", 1: "dog", 2: "fox"}
    assert labels_of(model, partial + partial, **reference(model, "complete")) == [1, 2, 1, 2]
    assert labels_of(model, DataLoader(complete + partial, 2)) == [0, 1, 2, 1, 2]
    assert labels_of(model, Subset(complete + complete + partial, [7, 0, 4])) == [2, 0, 1]
    with pytest.raises(nncov.NncovError, match="same class different indices"):
        measure(model, DataLoader(complete + partial, 2, shuffle=True))


def test_runs_that_number_a_class_differently_are_not_combined():
    first = measure(identity(), table([0, 1, 2], ["cat", "dog", "fox"]))
    second = measure(identity(), (2 * one_hot([0, 1, 2]), ["ant", "cat", "dog"]))
    with pytest.raises(nncov.NncovError, match="indices of the classes cat, dog"):
        nncov.combine(first, second)


def test_signs_beside_a_frame_are_all_labelled():
    assert codes(measure(identity(2), (table([0, 1], 0, 2)[["a", "b"]], [-1, 1]))) == []


@pytest.mark.parametrize(("classes", "message"), [({"cat", "dog"}, "has no order"), ("cat,dog", "names a file")])
def test_classes_in_a_wrong_form_name_the_right_one(classes, message):
    with pytest.raises(nncov.NncovError, match=message):
        read_classes(classes)
