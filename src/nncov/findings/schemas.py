"""Defines the schemas of findings.json and of the checkpoint in a findings folder.

The field names here are the keys in the files, so changing one needs a new format and a migration in `io/formats.py`.
The classes that hold the same data in memory are separate, and can be renamed freely.
"""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field, JsonValue, Strict, model_validator

from nncov.io.schemas import Count, Integer, Number, Schema, StoredAssumption

# JSON has no tuples, so all of these arrive as lists.
StoredDraws = Annotated[tuple[float, ...], Strict(False)]
StoredStep = Annotated[tuple[Count, float, StoredDraws], Strict(False)]
"""A step is stored as its mutator's position, its strength and its draws."""
StoredChain = Annotated[tuple[StoredStep, ...], Strict(False)]
StoredMutant = Annotated[tuple[Count, StoredChain], Strict(False)]
"""A mutant is stored as its seed's position and its chain."""
StoredFailure = Annotated[tuple[Count, Count, Count], Strict(False)]
"""A failure is stored as its seed's position, its oracle's position and its failure mode."""


class ManifestSchema(Schema):
    """This is the base of the schemas of findings.json. Each reader takes the keys that it needs."""

    model_config = ConfigDict(extra="ignore")


class StoredReplaySettings(ManifestSchema):
    """These settings say how the findings were fed to the model."""

    weights: str
    task: str
    bounds: list[float] | None
    channels: str | None
    mean: list[float] | None
    std: list[float] | None
    image_size: list[int] | None
    made_for_model: bool
    records: dict[str, JsonValue] | None = None
    tolerance: float | None = None
    output: str | None = None
    scores: str | None = None
    encoder: dict[str, str | None] | None = None
    scales_pixels: bool = False
    reverses_channels: bool = False
    task_options: dict[str, JsonValue] = Field(default_factory=dict)
    listed_classes: dict[Annotated[int, Strict(False)], str] | None = None
    sampling_rate: Count | None = None


class StoredFinding(ManifestSchema):
    """Every finding names the oracle that it failed."""

    oracle: str


class StoredManifest(ManifestSchema):
    """This is the part of findings.json that both `fuzz` and `attack` write, and that `replay` needs."""

    classes: Count | None
    class_names: dict[Annotated[int, Strict(False)], str] = Field(default_factory=dict)
    settings: StoredReplaySettings
    findings: list[StoredFinding]


class StoredStepDescription(ManifestSchema):
    """This describes one mutation step of a finding."""

    mutator: str
    strength: float
    draws: list[float]
    text: str


class StoredFuzzFinding(ManifestSchema):
    """This is the stored form of `Finding`."""

    source: Integer
    name: str | None
    oracle: str
    expected: Integer | None
    predicted: Integer | None
    wrong: Integer | None
    confidence: float | None
    steps: list[StoredStepDescription]
    steps_found: Count
    evaluation: Count
    ssim: float | None
    failure: str | None = None
    expected_text: str | None = None
    predicted_text: str | None = None
    seed_confidence: float | None = None
    expected_confidence: float | None = None
    near_boundary: bool = False


class StoredHeldOutTest(ManifestSchema):
    """This is the stored form of `HeldOutTest`."""

    seeds: Annotated[Count, Field(ge=1)]
    broken: Count
    control: Literal["random", "parts", "unchanged"]
    control_rate: float
    p: float

    @model_validator(mode="after")
    def _check_counts(self) -> "StoredHeldOutTest":
        if self.broken > self.seeds:
            raise ValueError("more seeds are broken than were tested")
        return self


class StoredCauseExample(ManifestSchema):
    """This is the stored form of `CauseExample`."""

    row: Count
    confidence_before: float | None
    confidence_after: float | None
    expected_after: float | None


class StoredCampaignCause(ManifestSchema):
    """This is the stored form of `CampaignCause`."""

    description: str
    trigger: str
    mutators: list[str]
    oracle: str
    rows: list[Count]
    seeds: Count
    confirmed: bool
    test: StoredHeldOutTest | None
    examples: list[StoredCauseExample]


class StoredMotion(Schema):
    """This is the stored form of `Motion`."""

    inverse: Annotated[tuple[float, float, float, float, float, float], Strict(False)]
    size: Annotated[tuple[Count, Count], Strict(False)]


class StoredDetails(Schema):
    """This is the stored form of `FindingDetails`."""

    targets: list[Any]
    motions: list[StoredMotion | None]
    drawings: dict[Annotated[int, Strict(False)], dict[str, JsonValue]]


class StoredCampaign(ManifestSchema):
    """This is the stored form of `Campaign`, which is the findings.json that `fuzz` writes."""

    evaluations: Count
    stop_reason: str
    seeds: Count
    seeds_set_aside: Count
    failures: Count
    rejected: Count
    seed_evaluations: Count
    shrink_evaluations: Count
    seconds: float
    mutators: dict[str, dict[str, Count]]
    coverage: dict[str, JsonValue]
    curve: dict[str, list[Number | None]]
    control: dict[str, JsonValue] | None
    naturalness: dict[str, JsonValue]
    classes: Count | None
    class_names: dict[str, str]
    settings: dict[str, JsonValue]
    warnings: list[str]
    warning_codes: list[str] | None = None
    """This key is optional in format 1."""
    assumptions: list[StoredAssumption] = Field(default_factory=list)
    findings: list[StoredFuzzFinding]
    causes: list[StoredCampaignCause] = Field(default_factory=list)
    """This key and the next two are optional in format 1."""
    seeds_near_boundary: Count = 0
    cause_evaluations: Count = 0

    @model_validator(mode="after")
    def _check_rows_of_causes(self) -> "StoredCampaign":
        for cause in self.causes:
            if any(row >= len(self.findings) for row in [*cause.rows, *(example.row for example in cause.examples)]):
                raise ValueError("a cause names a finding that does not exist")
        return self


class StoredFailureRecord(Schema):
    """This is the stored form of `FailureRecord`."""

    chain: StoredChain
    evaluation: Count
    steps_found: Count
    shrunk: bool


class StoredSearchStats(Schema):
    """This is the stored form of `SearchStats`."""

    proposed: list[Count]
    rejected: list[Count]
    evaluations: Count
    proposals: Count
    failures: Count
    rounds: Count
    shrink_evaluations: Count
    seconds: float
    curve: list[list[Number | None]]
    curve_rounds: Count


class StoredSearch(Schema):
    """This is the stored form of `Search`. A checkpoint has one under "search", and may have one under "control"."""

    found: list[Annotated[tuple[StoredFailure, StoredFailureRecord], Strict(False)]]
    tally: StoredSearchStats
    corpus: dict[str, Any]
    """This follows one of the four schemas below, depending on the guide."""
    criterion: Any
    """This is whatever the criterion's `state` returned."""
    random: dict[str, JsonValue]


class StoredUniformCorpus(Schema):
    """This is the stored form of `UniformCorpus`."""

    kept: list[list[StoredChain]]


class StoredPaperCorpus(Schema):
    """This is the stored form of `PaperCorpus`. Each of `lanes` is a parent's position in `pool` and its tries."""

    pool: list[StoredMutant]
    successes: list[Count]
    lanes: list[Annotated[tuple[Count, Count], Strict(False)]]


class StoredMarginCorpus(Schema):
    """This is the stored form of `MarginCorpus`. `aims` holds its targets, and `gaps` its margins."""

    aims: np.ndarray
    gaps: np.ndarray
    tries: np.ndarray
    broken: np.ndarray
    chains: list[list[StoredChain]]
    donors: list[StoredChain]


class StoredTransferCorpus(Schema):
    """This is the stored form of `TransferCorpus`."""

    is_broken: np.ndarray
    failing_chains: list[StoredChain]
