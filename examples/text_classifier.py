"""Measure and fuzz a sentiment model: python examples/text_classifier.py FOLDER, which has train.tsv and dev.tsv."""

import json
import sys
from pathlib import Path

import nncov

folder = Path(sys.argv[1])
model = nncov.load_model("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")

run = nncov.measure(model, folder / "dev.tsv", limit=50, train=folder / "train.tsv", train_limit=100)
nncov.report(run, html="sentiment.html")
print(f"accuracy {run.accuracy:.1%}, region coverage {run['region'].value:.1%}")

campaign = nncov.fuzz(model, folder / "dev.tsv", limit=10, budget=50, out="sentiment-findings")
print(f"found {campaign.distinct_failures} failures")
for finding, text in zip(campaign.findings, campaign.inputs.x, strict=True):
    print(f"  {finding.name}\n  {json.loads(text)[0]}\n")
