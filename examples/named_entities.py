"""Score and fuzz a model that finds named entities: python examples/named_entities.py."""

import pandas as pd

import nncov

SENTENCES = {
    "Angela Merkel opened a factory of Siemens near Leipzig .": "B-PER I-PER O O O O B-ORG O B-LOC O",
    "Liverpool signed a keeper from Brazil .": "B-ORG O O O O B-LOC O",
    "Florence thanked Victoria for the flowers .": "B-PER O B-PER O O O O",
    "we met obama in chicago": "O O B-PER O B-LOC",
}
test = pd.DataFrame({"tokens": map(str.split, SENTENCES), "tags": map(str.split, SENTENCES.values())})
model = nncov.load_model("hf:dslim/bert-base-NER")

run = nncov.measure(model, test, criteria="nc", html="entities.html")
print(f"F1 {run.metrics['f1']:.1%}, recall {run.metrics['recall']:.1%}")

campaign = nncov.fuzz(model, test, budget=40, out="entity-findings")
print(f"found {campaign.distinct_failures} failures")
for finding in campaign.findings:
    print(f"  {finding.name}")
