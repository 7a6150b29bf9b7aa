"""Train a segmenter of coloured squares, then score, compare and fuzz it: python examples/segmentation.py"""

import copy

import torch
from torch import nn

import nncov

torch.manual_seed(0)
classes = ["background", "red", "green", "blue"]
masks = torch.zeros(400, 24, 24, dtype=torch.long)
for index, (top, left) in enumerate(torch.randint(2, 14, (400, 2)).tolist()):
    masks[index, top : top + 8, left : left + 8] = index % 3 + 1
images = 0.5 * torch.rand(400, 3, 24, 24) + 0.5 * nn.functional.one_hot(masks)[..., 1:].movedim(3, 1)

network = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1))
optimiser = torch.optim.Adam(network.parameters(), 0.03)
for rows in torch.randint(300, (200, 8)):
    optimiser.zero_grad()
    nn.functional.cross_entropy(network(images[rows]), masks[rows]).backward()
    optimiser.step()

test = images[300:], masks[300:]
run = nncov.measure(network, test, classes=classes)
nncov.report(run, html="segmentation.html")  # It has the IoU of each class, and the masks of the worst images.
print(f"mIoU {run.metrics['miou']:.3f}, pixel accuracy {run.metrics['pixel_accuracy']:.3f}")

# An export that mixes up the order of the classes keeps most pixels right, and fails the comparison.
swapped = copy.deepcopy(network)
swapped[2].weight.data = network[2].weight.data[[0, 2, 1, 3]]
swapped[2].bias.data = network[2].bias.data[[0, 2, 1, 3]]
changed = nncov.measure(swapped, test, classes=classes)
passed = nncov.diff(run, changed, max_drop="miou=1%").passed
print(f"with two classes swapped: mIoU {changed.metrics['miou']:.3f}, and the gate {'passes' if passed else 'fails'}")

# Masks move with their images, so a network without strides gives no finding under shifts.
campaign = nncov.fuzz(network, test, classes=classes, limit=20, mutators="shift", budget=200)
print(f"shifts break {campaign.seeds_broken} of {campaign.seeds} images")
