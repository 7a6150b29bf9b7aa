"""A regressor and a multi-label model for the Adult table, each trained in a few seconds from a fixed seed."""

from collections.abc import Callable

import numpy as np
import pandas
import torch
import torch.nn.functional as F
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import Tensor, nn

import nncov
from benchmarks import material
from nncov.models.model import Model

TRAINING_ROWS = 6000
TRAITS = ["high_income", "married", "long_hours", "graduate"]


def age_tables() -> tuple[pandas.DataFrame, pandas.DataFrame]:
    """Return the training and the test rows. The target is the column "age"."""
    table = pandas.read_csv(material.data_path("tabular/adult.csv")).drop(columns="fnlwgt")
    return table[:TRAINING_ROWS], table[TRAINING_ROWS:].reset_index(drop=True)


def trait_tables() -> tuple[pandas.DataFrame, pandas.DataFrame]:
    """Return the training and the test rows, with the 0/1 columns `TRAITS` in place of those they are made of."""
    train, test = (
        table.assign(
            high_income=(table.income == ">50K").astype(int),
            married=table.marital_status.str.startswith("Married").astype(int),
            long_hours=(table.hours_per_week > 40).astype(int),
            graduate=(table.education_num >= 13).astype(int),
        ).drop(columns=["income", "marital_status", "hours_per_week", "education", "education_num"])
        for table in age_tables()
    )
    return train, test


def age_regressor() -> Model:
    """Return a model that predicts age in years."""
    table, _ = age_tables()
    return _train(table.drop(columns="age"), table[["age"]].to_numpy(), F.smooth_l1_loss)


def trait_model() -> Model:
    """Return a model with one logit for each of `TRAITS`."""
    table, _ = trait_tables()
    return _train(table.drop(columns=TRAITS), table[TRAITS].to_numpy(), F.binary_cross_entropy_with_logits)


def _train(rows: pandas.DataFrame, targets: np.ndarray, loss: Callable[[Tensor, Tensor], Tensor]) -> Model:
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
        sparse_threshold=0,
    )
    x = torch.tensor(encoder.fit_transform(rows), dtype=torch.float32)
    y = torch.tensor(targets, dtype=torch.float32)
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, y.shape[1])
    )
    optimiser = torch.optim.Adam(network.parameters(), 0.005)
    for _ in range(8):
        for batch in torch.randperm(len(x)).split(128):
            optimiser.zero_grad()
            loss(network(x[batch]), y[batch]).backward()
            optimiser.step()
    return nncov.load_model(network.eval(), encode=encoder.transform)
