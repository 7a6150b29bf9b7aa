"""`audit`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nncov.capture.blocks import iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.criteria.base import Criterion
from nncov.data.batch import Batch, index_range
from nncov.data.suite import Suite
from nncov.errors import NncovError, UsageError, format_count, format_list
from nncov.findings.models import low_accuracy_advice
from nncov.io.files import PathLike, check_document, write_text
from nncov.models.loader import ModelLike
from nncov.reports.pages import write_page
from nncov.reports.text import format_json
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import CriteriaLike, choose_criteria, fit_criteria, reference_for
from nncov.selection.priority import apfd, random_range
from nncov.studies.auditing.bank import Bank
from nncov.studies.auditing.draws import Stock, facts
from nncov.studies.auditing.judging import CONTROLS, Entry, Judge, conclude, inflation, is_saturated, recommendation
from nncov.studies.auditing.result import Audit
from nncov.studies.presentation import check_folder
from nncov.studies.variation import Rng, at_size, made_up, variation_for

SUITES, SIZE, PADDINGS = 200, 500, 10
MIN_SUITES, MAX_SUITES = 20, 10_000
MIN_SIZE, MIN_FAILURES = 25, 10
# Suites overlap too much to differ unless the data is this many times their size.
POOL = 4
MAX_BYTES = 2**32
_NO_LABELS = "An audit counts failures, so it needs labels, and {} has none that fit. See --labels, --label, --classes."


def audit(
    model: ModelLike,
    test: Any,
    *,
    train: Any = None,
    profile: Profile | PathLike | None = None,
    criteria: CriteriaLike | None = None,
    suites: int = SUITES,
    size: int | None = None,
    out: PathLike | None = None,
    html: PathLike | None = None,
    **options: Any,
) -> Audit:
    """Find out which criterion, if any, follows the failures of this model.

    `suites` suites of `size` inputs are drawn from the labelled `test`. They differ in class balance, redundancy and
    corruption. Every input passes through the model once.

        result = nncov.audit(model, test_loader, train=train_loader)
        result.recommended
    """
    if not MIN_SUITES <= suites <= MAX_SUITES or (size is not None and size < MIN_SIZE):
        raise UsageError(
            f"A correlation needs --suites from {MIN_SUITES} to {MAX_SUITES:,}, and --size from {MIN_SIZE}."
        )
    chosen = list({c.label: c for c in choose_criteria(criteria, train is not None or profile is not None)}.values())
    if paired := [criterion.label for criterion in chosen if criterion.needs_originals]:
        raise UsageError(f"{paired[0]} needs given pairs, which drawn suites lack. Drop pairs=given.")
    if html is not None:
        check_document(html)
    if out is not None:
        check_folder(Path(out), "audit")
    extractor = ActivationExtractor(model, ModelOptions.parse(options))
    suite, rng = extractor.reader.open(test), np.random.default_rng(extractor.options.seed)
    with reference_for(extractor, train, profile, chosen) as fit, extractor.running():
        batches = _labelled(extractor, suite)
        _checked_size(sum(map(len, batches)), size)  # Before the reference, which takes long.
        reasons = fit_criteria(extractor, fitted, chosen, criteria is not None) if (fitted := fit()) else {}
        bank = Bank([criterion for at, criterion in enumerate(chosen) if at not in reasons])
        bank.add(iter_blocks(extractor, suite, "Suite", iter(batches)))
        real = np.sort(np.unique(bank.columns["hash"], return_index=True)[1])
        size, failed = _checked_size(len(real), size), _failed(extractor, suite, bank, real)
        orders, warnings = _orders(bank, real, failed, size, rng), list[str](extractor.warnings())
        stock = _stock(extractor, bank, batches, real, size, rng)
    if failed.mean() > 0.75:
        warnings.append(f"The model fails on {failed.mean():.0%} of the inputs. {low_accuracy_advice()}")
    if len(stock.junk) == 1:
        warnings.append("These inputs cannot be changed, so corrupted, noisy and invalid ones were not tried.")
    undefined = {chosen[at].label: reason for at, reason in reasons.items()}
    result = _judged(extractor, bank, stock, suites, size, orders, undefined, warnings, rng)
    if out is not None:
        result._presentation.write(Path(out), "audit")
        write_text(Path(out, "audit.json"), format_json(result.to_dict()))
    write_page(result._page, html, out)
    return result


def _labelled(extractor: ActivationExtractor, suite: Suite) -> list[Batch]:
    """The inputs that have labels, numbered afresh."""
    batches, count, held = list[Batch](), 0, 0
    for read in extractor.batches(suite):
        if read.labels is not None and len(rows := (read.labels >= 0).nonzero()[:, 0]):
            batch = at_size(extractor, read if len(rows) == len(read) else read.take(rows.tolist()))
            batches.append(replace(batch, indices=index_range(range(count, count := count + len(batch)))))
            if (held := held + getattr(batch.inputs, "nbytes", 0)) > MAX_BYTES:
                raise NncovError(f"The suite takes more than {MAX_BYTES // 2**30} GiB. Use less, with --limit.")
    if not batches:
        raise NncovError(_NO_LABELS.format(format_list(suite.names)))
    return batches


def _checked_size(inputs: int, size: int | None) -> int:
    if inputs < POOL * (size or MIN_SIZE):
        what = f"Suites of {size:,} need" if size else "An audit needs"
        raise NncovError(
            f"{what} {POOL * (size or MIN_SIZE):,} distinct labelled inputs, and there are {inputs:,}. "
            f"Give more{', or lower --size' * bool(size)}."
        )
    return size or min(SIZE, inputs // POOL)


def _failed(extractor: ActivationExtractor, suite: Suite, bank: Bank, real: np.ndarray) -> np.ndarray:
    if not extractor.labels_are_usable(suite):
        raise NncovError(_NO_LABELS.format(format_list(suite.names)))
    failed = bank.columns["label"][real] != bank.columns["predicted"][real]
    if (count := int(failed.sum())) < MIN_FAILURES:
        about = f"about {len(real) * MIN_FAILURES // count:,} inputs" if count else "harder inputs"
        raise NncovError(
            f"A correlation needs {MIN_FAILURES} misclassified inputs, and there are {count} among {len(real):,}. "
            f"Give {about}, or add those that 'nncov fuzz' finds as another --test."
        )
    return np.asarray(failed)


def _orders(bank: Bank, real: np.ndarray, failed: np.ndarray, size: int, rng: Rng) -> dict[str, Any]:
    """The APFD of each criterion's order, by its label. Ties are in a random order."""
    shuffled, seen = rng.permutation(len(real)), rng.choice(real, size // 2, replace=False)

    def of(priority: np.ndarray) -> float | None:
        return apfd(failed[shuffled][np.argsort(-priority[real][shuffled], kind="stable")])

    return {
        "criteria": {criterion.label: of(bank.priorities(criterion, seen)) for criterion in bank.criteria},
        "controls": {
            "gini": of(bank.columns["gini"]),
            "random": 0.5,
            "random_range": random_range(len(real), int(failed.sum())),
        },
    }


def _stock(
    extractor: ActivationExtractor, bank: Bank, batches: Sequence[Batch], real: np.ndarray, size: int, rng: Rng
) -> Stock:
    probes, corrupted = np.sort(rng.choice(real, size, replace=False)), np.full(len(real), -1)
    junk = {"duplicates": probes}

    def added(stage: str, rows: np.ndarray, change: Callable[[Batch, Rng], Batch]) -> np.ndarray:
        def changed() -> Iterator[Batch]:
            for batch in batches:
                if len(own := np.flatnonzero(np.isin(batch.indices.numpy(), rows))):
                    yield change(batch.take(own.tolist()), rng)

        return bank.add(iter_blocks(extractor, made_up(len(rows)), stage, changed()))

    if variation := variation_for(extractor, batches[0]):
        half = np.sort(rng.choice(len(real), len(real) // 2, replace=False))
        corrupted[half] = added("Corrupted", real[half], variation.corrupted)
        junk["noise"], junk["invalid"] = (
            added("Noisy", probes, variation.noisy),
            added("Invalid", probes, variation.invalid),
        )
    return Stock(real, corrupted, probes, junk)


def _judged(
    extractor: ActivationExtractor,
    bank: Bank,
    stock: Stock,
    suites: int,
    size: int,
    orders: dict[str, Any],
    undefined: dict[str, str],
    warnings: list[str],
    rng: Rng,
) -> Audit:
    known, values, gains = [], [], dict[str, list[np.ndarray]]()
    for done in range(suites):
        rows = stock.varied(bank.columns["label"], size, rng)
        known.append(facts(bank, rows))
        values.append(bank.values(rows))
        extractor.report_progress("Suites", done + 1, suites)
    for _ in range(PADDINGS):
        padded = {kind: np.array(bank.values(rows)) for kind, rows in stock.padded(rng)}
        for kind in list(padded)[1:]:
            gains.setdefault(kind, []).append(padded[kind] - padded[""])
    columns = {key: np.array([each[key] for each in known]) for key in known[0]}
    judge = Judge(columns, extractor.task.classes or 0, extractor.options.seed)
    if not judge.targets:
        raise NncovError(
            f"All {format_count(suites, 'suite')} find equally many failures. Give more inputs, or --suites."
        )

    def entry(at: int, criterion: Criterion) -> Entry:
        own = np.array(values)[:, at]
        full = not np.isnan(own).any() and is_saturated(criterion.kind, criterion.name, own, columns["distinct inputs"])
        return judge.entry(criterion.label, own, "saturated" if full else None) | {
            "saturated": full,
            "median": float(np.median(own)),
            "apfd": orders["criteria"][criterion.label],
            "inflation": inflation({kind: [gain[at] for gain in some] for kind, some in gains.items()}),
        }

    blank: Entry = {"saturated": False, "median": None, "apfd": None, "inflation": {}}
    entries = [entry(at, criterion) for at, criterion in enumerate(bank.criteria)]
    entries += [judge.entry(label, np.zeros(0), reason) | blank for label, reason in undefined.items()]
    controls = [judge.entry(name, columns[name]) for name in CONTROLS]
    conclude(entries, controls)
    labels = [criterion.label for criterion in bank.criteria]
    return Audit(
        model=extractor.runner.model.name,
        inputs=len(stock.real),
        failures=int(facts(bank, stock.real)["failures"]),
        size=size,
        criteria=tuple(entries),
        controls=tuple(controls),
        apfd=orders["controls"],
        recommended=next((each["label"] for each in entries if each["verdict"] == "useful"), None),
        recommendation=tuple(recommendation(entries, controls, orders["controls"])),
        suites=tuple({**each, **dict(zip(labels, own, strict=True))} for each, own in zip(known, values, strict=True)),
        warnings=(*warnings, *(f"{label} is undefined: {reason}." for label, reason in undefined.items())),
    )
