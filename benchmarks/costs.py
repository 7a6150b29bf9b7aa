"""What each criterion costs alone, beside the passes through the model that feed it."""

import time
from collections.abc import Iterator

from benchmarks import material
from nncov.capture.blocks import iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.criteria.names import DEFAULTS
from nncov.criteria.registry import create_criterion
from nncov.runs.reference_fit import build_profile, fit_criteria


def resnet20() -> Iterator[str]:
    extractor = ActivationExtractor(material.resnet20(), ModelOptions.parse({}))
    train, test = (
        extractor.reader.open(material.cifar("train-0"), "train"),
        extractor.reader.open(material.cifar("test")),
    )
    with extractor.running():
        start = time.perf_counter()
        profile = build_profile(extractor, train, [])
        batches = [block.activations for block in iter_blocks(extractor, test, "Suite")]
        passes = time.perf_counter() - start
        for spec in (*DEFAULTS, "nlc:greedy=true", "cc", "ss", "sv", "vs", "vv"):
            # Criteria share work through a batch's memo, which would flatter whichever comes second.
            criterion, fresh = create_criterion(spec), [batch.take(slice(None)) for batch in batches]
            start = time.perf_counter()
            fit_criteria(extractor, profile, [criterion], strict=True)
            for batch in fresh:
                criterion.update(batch)
            criterion.value()
            seconds = time.perf_counter() - start
            yield f"ResNet-20, {spec}: {seconds / passes:.1%} of the passes ({seconds:.2f} s against {passes:.1f} s)"
