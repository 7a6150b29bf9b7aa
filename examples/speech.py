"""Compare speakers, and fuzz a speech model: python examples/speech.py FOLDER, which has clips and a metadata.csv."""

import sys

import nncov

folder = sys.argv[1]
model = nncov.load_model("hf:facebook/wav2vec2-base-960h")

diagnosis = nncov.check(model, folder, slice_by="speaker", html="speech.html")
print(f"word error rate {diagnosis.metrics['wer']:.1%}")
for group in diagnosis.groups:
    print(f"  {group.value}: {group.error_rate:.1%} on {group.size} clips")

campaign = nncov.fuzz(model, folder, budget=100, out="speech-findings")
for finding in campaign.findings:
    print(f"{finding.name}: {finding.failure}, after {' and '.join(step['text'] for step in finding.steps)}")
