"""DSA and LSA against dnn-tip, on ResNet-20's traces: 10,000 references and 10,000 tests of 64 features."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np

from benchmarks import material
from benchmarks.figures import Figure, median_seconds
from nncov.criteria.numerics.densities import ClassDensities
from nncov.criteria.numerics.neighbours import DistanceSurprise


def against_dnn_tip() -> Iterator[Figure]:
    from dnn_tip.surprise import DSA, LSA, MultiModalSA

    model = material.resnet20()
    (known, known_classes), (new, new_classes) = (
        material.traces(model, material.cifar(n)[0]) for n in ("train-0", "test")
    )
    fitting, scoring = (known.numpy(), known_classes.numpy()), (new.numpy(), new_classes.numpy())
    contests = {
        "DSA": (
            lambda: DistanceSurprise(known, known_classes)(new, new_classes),
            lambda: DSA(*fitting)(*scoring),
            100,
            1,
        ),
        "LSA": (
            lambda: ClassDensities(known, known_classes).lsa(new, new_classes),
            lambda: MultiModalSA.build_by_class(*fitting, lambda traces, _: LSA(traces))(*scoring),
            5,
            5,
        ),
    }
    for name, (ours, theirs, target, rounds) in contests.items():
        yield _contest(name, ours, theirs, target, rounds)


def _contest(name, ours, theirs, target, rounds) -> Figure:
    peer_values, quiet = [], io.StringIO()
    values = ours().numpy()
    with warnings.catch_warnings(), contextlib.redirect_stderr(quiet), contextlib.redirect_stdout(quiet):
        warnings.simplefilter("ignore")
        (peer,) = median_seconds(lambda: peer_values.append(theirs()), rounds=rounds)
    (own,) = median_seconds(ours, rounds=5)
    difference = float(np.abs(values - peer_values[0]).max())
    if not difference < 1e-3:
        raise AssertionError(f"{name} differs from dnn-tip's by up to {difference}")
    detail = f"{own:.3f} s against {peer:.2f} s, fitting included; values differ by at most {difference:.1e}"
    return Figure(f"{name}, speed over dnn-tip", peer / own, detail, at_least=target)
