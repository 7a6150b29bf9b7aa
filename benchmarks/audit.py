"""Times an audit against one measurement of the same data."""

from collections.abc import Iterator

import nncov
from benchmarks import material
from benchmarks.figures import Figure, median_seconds


def resnet20() -> Iterator[Figure]:
    model = material.resnet20()
    train = material.cifar("train-0")
    test = material.cifar("test")
    audits = []
    measuring, auditing = median_seconds(
        lambda: nncov.measure(model, test, train=train),
        lambda: audits.append(nncov.audit(model, test, train=train)),
    )
    detail = f"{len(audits[0].suites)} suites of {audits[0].size} in {auditing:.1f} s, against {measuring:.1f} s"
    yield Figure("ResNet-20, an audit against one measurement", auditing / measuring, detail, at_most=5)
