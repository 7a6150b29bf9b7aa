"""Finds the people for whom a regressor predicts the working hours badly.

Run it with the path of the Adult census table: python examples/regression.py adult.csv
"""

import sys

import pandas as pd
import torch
from torch import nn

import nncov

people = pd.read_csv(sys.argv[1]).dropna().sample(6000, random_state=0)
hours = torch.tensor(people.pop("hours_per_week").to_numpy(), dtype=torch.float32)
numbers = pd.get_dummies(people, dtype=float)
mean, std = numbers.mean(), numbers.std().clip(lower=0.3)


def encode(rows):
    columns = pd.get_dummies(rows, dtype=float).reindex(columns=numbers.columns, fill_value=0)
    return torch.tensor(((columns - mean) / std).to_numpy(), dtype=torch.float32)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(numbers.shape[1], 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
nn.init.constant_(model[-1].bias, 40)
optimiser = torch.optim.Adam(model.parameters(), 3e-3)
x = encode(people[:3000])
for _ in range(60):
    optimiser.zero_grad()
    nn.functional.mse_loss(model(x)[:, 0], hours[:3000]).backward()
    optimiser.step()

diagnosis = nncov.check(model, (people[3000:], hours[3000:]), task="regression", encode=encode, html="hours.html")
print(f"The mean absolute error is {diagnosis.metrics['mae']:.1f} hours.")
for headline in diagnosis.headlines:
    print(headline.sentence)
