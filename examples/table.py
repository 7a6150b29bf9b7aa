"""Train, measure and fuzz a model of a table, with its own encoding of rows: python examples/table.py adult.csv"""

import sys

import pandas
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import nncov

torch.manual_seed(0)
table = pandas.read_csv(sys.argv[1])
train, test = table[:6000], table[6000:]
encoder = make_column_transformer(
    (StandardScaler(), make_column_selector(dtype_include="number")), remainder=OneHotEncoder(handle_unknown="ignore")
).fit(train.drop(columns="income"))
network = nn.Sequential(nn.Linear(len(encoder.get_feature_names_out()), 32), nn.ReLU(), nn.Linear(32, 2))
model = nncov.load_model(network, encode=encoder.transform)

nncov.train(model, train, label="income", epochs=3)
run = nncov.measure(model, test, train=train, label="income")
nncov.report(run, html="income.html")
print(f"accuracy {run.accuracy:.1%}, region coverage {run['region'].value:.1%}")

# Does the prediction change with these columns alone? Without labels, every person counts, right or wrong.
people = test.drop(columns="income")
campaign = nncov.fuzz(model, people, free=["race", "sex"], mutators="category", out="income-findings")
print(f"race or sex changes the prediction for {campaign.seeds_broken} of {campaign.seeds} people")

# How do the accuracy and the share of high incomes change if everyone has the same race or sex?
sweep = nncov.fuzz(model, test, label="income", sweep=True, free=["race", "sex"], mutators="category")
print(sweep.to_frame()[["column", "category", "accuracy", "changed_predictions", "mean_prediction"]])
