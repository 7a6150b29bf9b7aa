"""Train, check and fuzz a model that gives each person several labels: python examples/multilabel.py adult.csv"""

import sys

import pandas
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import nncov

table = pandas.read_csv(sys.argv[1])[:4000]
traits = pandas.DataFrame(
    {"high income": table.income == ">50K", "long hours": table.hours_per_week > 40, "degree": table.education_num > 12}
)
people = table[["age", "workclass", "occupation", "relationship", "race", "capital_gain", "native_country"]]
labels = torch.tensor(traits.to_numpy(), dtype=torch.float32)
encoder = make_column_transformer(
    (StandardScaler(), make_column_selector(dtype_include="number")), remainder=OneHotEncoder(handle_unknown="ignore")
)
x = torch.tensor(encoder.fit_transform(people[:3000]).toarray(), dtype=torch.float32)

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, 3))
optimiser = torch.optim.Adam(network.parameters(), 0.02)
for _ in range(80):
    optimiser.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(network(x), labels[:3000]).backward()
    optimiser.step()

model = nncov.load_model(network, encode=encoder.transform)
test = people[3000:], labels[3000:]
run = nncov.measure(model, test, classes=list(traits), html="traits.html")
print(f"F1 {run.metrics['f1']:.3f}, and {run.metrics['f1_macro']:.3f} as a mean over the classes")

# A finding is a label that the model had clearly right, and gets clearly wrong with only these columns changed.
free = ["race", "native_country"]
campaign = nncov.fuzz(model, test, classes=list(traits), free=free, mutators="category", limit=100, budget=600)
print(f"race or country overturns a label for {campaign.seeds_broken} of {campaign.seeds} people")
