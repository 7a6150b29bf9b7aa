"""`check`, which says where a model fails and what its test set lacks. On a stored run it does not import torch."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nncov.api.calls import add_warnings, start_call, unused_option_warnings, write_reports
from nncov.api.signatures import takes_options
from nncov.config.coverage_options import CheckOptions
from nncov.config.specs import split_column_names
from nncov.diagnosis.analysis import diagnose
from nncov.diagnosis.examples import mark_shown_inputs
from nncov.diagnosis.gates import check_fail_on, fail_on_gates, parse_fail_on
from nncov.diagnosis.results import INPUT_LISTS
from nncov.diagnosis.results import Diagnosis as Diagnosis
from nncov.errors import NncovError, UsageError, option
from nncov.io.files import check_writable
from nncov.io.storage import check_replaceable, report_damage
from nncov.runs.compact import save_compact
from nncov.runs.gates import check_fail_under, fail_under_gates
from nncov.runs.input_set import DiagnosisData, InputSet
from nncov.runs.run import Run, as_run

if TYPE_CHECKING:
    from nncov.capture.extractor import ActivationExtractor


@takes_options(CheckOptions)
def check(model: Any = None, test: Any = None, **keywords: Any) -> Diagnosis:
    """Find where a model fails, what its test set lacks, and whether that set can be trusted.

    A model and a suite are enough. `train` or `profile` adds leaks and gaps, `new` adds gaps and the test for shift,
    and `metadata` and `slice_by` add your own groups. In place of the model and the suite you can give a run that
    `check` wrote, or its file. A failed gate raises nothing, so look at `passed`.

    Returns:
        The diagnosis. It is a run, as from `measure`, with `headlines`, `slices`, `gaps`, `leaks` and the other lists.

    Example:
        diagnosis = nncov.check(model, test_loader, train=train_loader, new=unlabelled_images)
        [headline.sentence for headline in diagnosis.headlines]
        nncov.check("check.nncov", fail_on="leaks").passed
    """
    if test is None and "run" not in keywords and _is_run(model):
        keywords["run"] = model
        model = None
    options = CheckOptions(model=model, test=test, **keywords)
    if (model is None) != (test is None) or (model is None and options.run is None) or isinstance(model, Run):
        raise UsageError(f"Give both {option('model')} and {option('test')}, or a run in place of both.")
    start_call(options)
    _check_request(options)

    extractor = None
    if options.run is None:
        run, extractor = _measure(options)
    else:
        run = as_run(options.run, options.samples)
        _require_same_data(run, options)
    with report_damage("run", run._file):
        diagnosis = diagnose(_apply_options(run, options, extractor))
    if options.model is not None:
        from nncov.diagnosis.second_pass import complete_diagnosis

        diagnosis = complete_diagnosis(diagnosis, options, extractor)
    if not options.samples:
        diagnosis = replace(diagnosis, _diagnosis_data=diagnosis.data.without_samples())
    diagnosis = mark_shown_inputs(diagnosis)
    if options.out is not None:
        diagnosis.save(options.out)
    if options.compact_out is not None:
        save_compact(diagnosis, options.compact_out)

    diagnosis = add_warnings(diagnosis, unused_option_warnings(options))
    gates = (*fail_on_gates(diagnosis, options.fail_on), *fail_under_gates(diagnosis, options.fail_under))
    diagnosis = replace(diagnosis, gates=gates)
    if options.csv is not None:
        for name in INPUT_LISTS:
            diagnosis.save_csv(name, Path(options.csv, f"{name}.csv"))
    write_reports(diagnosis, options)
    return diagnosis


def _is_run(argument: Any) -> bool:
    """Tell a run, or the path of one, from a model whose suite was forgotten."""
    if not isinstance(argument, str | os.PathLike):
        return isinstance(argument, Run)
    path = Path(argument)
    is_model_spec = ":" in path.name and not path.exists()
    return not is_model_spec and path.suffix not in (".onnx", ".pt2")


def _check_request(options: CheckOptions) -> None:
    """Raise an error for a slip that would otherwise show only after the work."""
    parse_fail_on(options.fail_on)
    if options.out is not None:
        check_replaceable(options.out, "run")
    if options.csv is not None:
        check_writable(Path(options.csv, f"{INPUT_LISTS[0]}.csv"))
    if isinstance(options.metadata, str | os.PathLike) and not Path(options.metadata).is_file():
        raise NncovError(f"There is no file {options.metadata}. Give {option('metadata')} the path of a table.")
    if options.tests_out is not None:
        if options.model is None:
            raise UsageError(f"{option('tests_out')} needs {option('model')} and {option('test')} beside the run.")
        if Path(options.tests_out).suffix.lower() != ".npz":
            raise UsageError(f"{option('tests_out')} writes images, so give it a name that ends in .npz.")
        from nncov.data.subset import check_destination

        check_destination(Path(options.tests_out), options.test)


def _require_same_data(run: Run, options: CheckOptions) -> None:
    """Refuse data that a run was not measured on. Beside a run and its model, data only supplies examples."""
    measured = run._diagnosis_data.input_sets if run._diagnosis_data else {}
    for name in ("train", "new"):
        if options.model is not None and name in options.chosen() and name not in measured:
            raise UsageError(f"The run was measured without {option(name)}. Leave out the run to measure again.")


def _measure(options: CheckOptions) -> tuple[Run, "ActivationExtractor | None"]:
    """Pass all the data through the model. Return the run, and the extractor if the work was done in this process."""
    from nncov.data.suite import require_paths
    from nncov.runs.measurement import create_extractor, measure_suite
    from nncov.runs.reference_fit import choose_criteria
    from nncov.runs.shards import measure_sharded
    from nncov.tasks.registry import possible_metrics

    check_fail_on(options.fail_on, options.has_reference, options.new is not None)
    if options.fail_under is not None:
        criteria = choose_criteria(options.criteria, options.has_reference)
        check_fail_under(options.fail_under, criteria, possible_metrics(options))
    require_paths(options.new)
    if options.workers is not None or options.scheduler is not None:
        return measure_sharded(options), None
    extractor = create_extractor(options)
    return measure_suite(options, extractor), extractor


def _apply_options(run: Run, options: CheckOptions, extractor: "ActivationExtractor | None") -> Run:
    """Return the run with the seed, the metadata and the columns to slice by that this call gives, if any."""
    data = run._diagnosis_data or DiagnosisData(InputSet.without_features(run.table))
    if "seed" in options.keywords():
        data = replace(data, seed=options.seed)
    if options.slice_by is not None:
        data = replace(data, slice_by=tuple(split_column_names(options.slice_by)))
    if options.metadata is not None or (options.slice_by and options.test is not None):
        from nncov.diagnosis.second_pass import read_user_columns  # The readers of data import torch.

        metadata = read_user_columns(options, run.table, data.slice_by, extractor)
        stored_columns = data.metadata if options.metadata is None else {}
        data = replace(data, metadata={**stored_columns, **metadata.columns})
        run = add_warnings(run, [warning for warning in metadata.warnings if warning not in run._warnings])
    return replace(run, _diagnosis_data=data)
