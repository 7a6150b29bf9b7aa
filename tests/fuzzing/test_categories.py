"""With few categories, every combination of them is tried."""

import itertools

import numpy as np
import pandas
import torch
from torch import nn

import nncov

EFFECTS = {"a": 0.0, "b": 0.1, "c": 0.3, "f": 0.0, "m": 0.2}


def encode(rows):
    return (rows["score"] + rows["group"].map(EFFECTS) + rows["sex"].map(EFFECTS)).to_numpy()[:, None]


def test_every_combination_is_tried_once(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"group": rng.choice(list("abc"), 80), "sex": rng.choice(list("fm"), 80)}
    people = pandas.DataFrame({"score": rng.uniform(-1, 0.5, 80), **columns})
    layer = nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0], [1.0]])
    variants = [people.assign(group=group, sex=sex) for group, sex in itertools.product("abc", "fm")]
    answers = np.hstack([encode(variant) > 0 for variant in variants])

    job = {"free": "group,sex", "mutators": "category", "out": tmp_path / "out"}
    model = nncov.load_model(layer, encode=encode)
    assert nncov.fuzz(model, people, budget=150, **job).stop_reason == "budget"
    campaign = nncov.fuzz(model, people, resume=True, **job)
    assert (campaign.stop_reason, campaign.evaluations) == ("exhausted", 80 * 5)
    assert campaign.seeds_broken == (answers.any(1) != answers.all(1)).sum()
