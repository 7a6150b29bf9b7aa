"""The functions that load a model and measure what data exercises in it."""

from typing import Any

from nncov.api.calls import add_warnings, finish_call, finish_run, start_call, unused_option_warnings
from nncov.api.signatures import takes_options
from nncov.capture.layer_list import LayerList
from nncov.config.coverage_options import (
    ExtractOptions,
    FitOptions,
    LayersOptions,
    LoadModelOptions,
    MeasureOptions,
    RecordOptions,
)
from nncov.io.storage import check_replaceable
from nncov.models import loader
from nncov.models.loader import ModelLike
from nncov.models.model import Model
from nncov.runs.extraction import LayerActivations, extract_activations, list_layers
from nncov.runs.gates import check_fail_under
from nncov.runs.measurement import measure_suite
from nncov.runs.profile import Profile as Profile
from nncov.runs.recorder import Recorder, create_recorder
from nncov.runs.reference_fit import choose_criteria, fit_profile
from nncov.runs.run import Run
from nncov.runs.shards import measure_sharded
from nncov.tasks.registry import possible_metrics


@takes_options(MeasureOptions)
def measure(model: ModelLike, test: Any, **keywords: Any) -> Run:
    """Measure what a suite exercises in a model, with every criterion in one pass.

    The model is handed back as it was. A failed gate raises nothing, so look at `run.passed`.

    Returns:
        The run. `run["kmnc"]` is one criterion's result, and `run.gates` is the outcome of `fail_under`.

    Example:
        run = nncov.measure(model, test_loader, train=train_loader, criteria=["nlc", "kmnc:k=100"])
        run["kmnc"].value
    """
    options = MeasureOptions(model=model, test=test, **keywords)
    start_call(options)
    if options.fail_under is not None:
        criteria = choose_criteria(options.criteria, options.has_reference)
        check_fail_under(options.fail_under, criteria, possible_metrics(options))
    if options.out is not None:
        check_replaceable(options.out, "run")
    on_cluster = options.workers is not None or options.scheduler is not None
    run = measure_sharded(options) if on_cluster else measure_suite(options)
    return finish_run(run, options)


@takes_options(FitOptions)
def fit(model: ModelLike, train: Any, **keywords: Any) -> Profile:
    """Summarise the reference data once, so that later calls need not read it.

    `criteria` matters only for those that start from the reference's own state, as `nlc:prior=true` does.

    Returns:
        The profile, which `measure`, `check` and others take as `profile`.

    Example:
        nncov.fit(model, train_loader, profile="train.profile")
    """
    options = FitOptions(model=model, train=train, **keywords)
    start_call(options)
    if options.profile is not None:
        check_replaceable(options.profile, "profile")
    profile = fit_profile(options, diagnose=True)
    if options.profile is not None:
        profile.save(options.profile)
    return finish_call(profile, options)


@takes_options(LayersOptions)
def layers(model: ModelLike, test: Any, **keywords: Any) -> LayerList:
    """List what `measure` would measure and what it would skip, from the first 32 inputs or `limit` of them.

    Returns:
        The `measured` layers with their neurons, and the `skipped` ones with the reasons.

    Example:
        nncov.layers(model, images).to_frame()
    """
    options = LayersOptions(model=model, test=test, **keywords)
    start_call(options)
    return finish_call(list_layers(options), options)


@takes_options(ExtractOptions)
def extract(model: ModelLike, data: Any, **keywords: Any) -> LayerActivations:
    """Return the neuron values that criteria see, for every input.

    All of them are held in memory, so more than 2^29 values (2 GiB as float32) are refused.

    Returns:
        A mapping from each layer's name to an (inputs, neurons) NumPy array. Rows are in input order, and are NaN
        for an input that did not reach the layer.

    Example:
        features = nncov.extract(model, images, layers="layer3.*")
        features["layer3.0.conv1"].shape
    """
    options = ExtractOptions(model=model, data=data, **keywords)
    return add_warnings(extract_activations(options), unused_option_warnings(options))


@takes_options(RecordOptions)
def record(model: ModelLike, **keywords: Any) -> Recorder:
    """Record every call of a model inside a `with` block. The calls return what they would have.

    Recorded inputs are taken as they are, so `mean`, `std` and the like apply to `train` only.

    Returns:
        A context manager. Its `label` takes the true classes of the latest call, and its `run` is the result.

    Example:
        with nncov.record(model, profile="train.profile") as recorder:
            for x, y in loader:
                model(x)
                recorder.label(y)
        recorder.run["kmnc"].value
    """
    options = RecordOptions(model=model, **keywords)
    start_call(options)
    return create_recorder(options, unused_option_warnings(options))


@takes_options(LoadModelOptions)
def load_model(model: ModelLike, **keywords: Any) -> Model:
    """Load a model with its preprocessing, ready to be measured any number of times.

    A factory is code that you choose to run. `mean`, `std`, `image_size` and `encode` replace what the model brings.

    Returns:
        The model, which every function takes. Its `module` is the network.

    Example:
        model = nncov.load_model("zoo:cifar-resnet20", weights="resnet20.safetensors", mean=0.5, std=0.25)
    """
    options = LoadModelOptions(model=model, **keywords)
    return loader.load_model(**options.keywords())
