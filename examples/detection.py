"""Score a detector, see which errors it makes, and fuzz it: python examples/detection.py instances.json [MODEL]"""

import sys

import nncov

data = sys.argv[1]
model = nncov.load_model(sys.argv[2] if len(sys.argv) > 2 else "hf:facebook/detr-resnet-50")

run = nncov.measure(model, data, limit=8)
nncov.report(run, html="detection.html")  # It has the errors by class and size, and the boxes on the worst images.
print(f"mAP {run.metrics['map']:.3f}, and {run.metrics['map50']:.3f} at an IoU of one half")

# Is an object that was found firmly lost when the image is shifted or its lighting changes?
campaign = nncov.fuzz(model, data, limit=4, budget=16, shrink=False, out="detection-findings")
print(f"small changes break {campaign.seeds_broken} of {campaign.seeds} images")
