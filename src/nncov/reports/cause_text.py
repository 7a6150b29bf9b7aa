"""Puts the causes of a fuzzing campaign into sentences, for the terminal and the page."""

from collections import Counter

from nncov.errors import format_count
from nncov.fuzzing.cause_results import CampaignCause, CauseExample, HeldOutTest
from nncov.fuzzing.results import Campaign
from nncov.reports.text import format_percent

MAX_NAMED_TRIGGERS = 3
MAX_CONFUSIONS = 3
# With fewer seeds than this, only a trigger that breaks most of them can be confirmed.
FEW_TEST_SEEDS = 50
CONTROL_NAMES = {"random": "a random other step", "parts": "one step left out", "unchanged": "no change"}


def as_sentence(description: str) -> str:
    """Give a description a capital letter and a full stop."""
    return f"{description[:1].upper()}{description[1:]}."


def describe_size(cause: CampaignCause) -> str:
    """Count a cause's findings and their seeds."""
    return f"{format_count(cause.findings, 'finding')} on {format_count(cause.seeds, 'seed')}"


def describe_evidence(cause: CampaignCause) -> str:
    """Say how large a tested cause is, and what its control did."""
    test = cause.test
    assert test is not None
    control = f"{format_percent(test.control_rate)} fail with {CONTROL_NAMES[test.control]}"
    return f"It has {describe_size(cause)}. It was tested on {format_count(test.seeds, 'other seed')}, where {control}."


def format_interval(test: HeldOutTest) -> str:
    """Write the 95% interval of the share of seeds that a trigger broke."""
    low, high = test.interval
    return f"{format_percent(low, 0)} to {format_percent(high, 0)}"


def describe_unconfirmed(campaign: Campaign) -> str:
    """Say how many findings have no confirmed cause, and which steps they have. It is empty if there are none."""
    others = [cause for cause in campaign.causes if not cause.confirmed]
    if not others:
        return ""
    findings = sum(cause.findings for cause in others)
    triggers = ", ".join(f"{cause.trigger} ({cause.findings:,})" for cause in others[:MAX_NAMED_TRIGGERS])
    tests = [cause.test for cause in campaign.causes if cause.test is not None]
    if not tests:
        return f"No cause was tested on other seeds. The commonest steps in the findings are: {triggers}."
    sentence = f"No cause was confirmed for {format_count(findings, 'finding')}. The commonest steps are: {triggers}."
    most_seeds = max(test.seeds for test in tests)
    if most_seeds < FEW_TEST_SEEDS:
        sentence += (
            f" The tests had only {format_count(most_seeds, 'seed')}. "
            "More seeds and a larger budget can confirm rarer causes."
        )
    return sentence


def describe_near_boundary(campaign: Campaign) -> str:
    """Count the findings whose seeds almost fail unchanged. It is empty if there are none."""
    sources = [finding.source for finding in campaign.findings if finding.near_boundary]
    if not sources:
        return ""
    return (
        f"The causes leave out {format_count(len(sources), 'finding')} on {format_count(len(set(sources)), 'seed')} "
        "near the decision boundary, where almost any change can tip the model."
    )


def describe_confusions(campaign: Campaign, cause: CampaignCause) -> str:
    """List the pairs of right and wrong class that occur most often, and more than once, in a cause's findings."""
    findings = [campaign.findings[row] for row in cause.rows]
    pairs = Counter(
        (finding.expected, finding.wrong)
        for finding in findings
        if finding.expected is not None and finding.wrong is not None
    )
    return ", ".join(
        f"{campaign.class_name(expected)} → {campaign.class_name(wrong)} ({count:,})"
        for (expected, wrong), count in pairs.most_common(MAX_CONFUSIONS)
        if count > 1
    )


def describe_confidences(campaign: Campaign, example: CauseExample) -> tuple[str, str]:
    """Say how sure the model is on an example's seed, and on the example. Either is empty if that is unknown."""
    finding = campaign.findings[example.row]
    before = _describe_confidence(campaign, finding.expected, example.confidence_before)
    after = _describe_confidence(campaign, finding.predicted, example.confidence_after)
    if finding.predicted != finding.expected and example.expected_after is not None:
        after += f", {_describe_confidence(campaign, finding.expected, example.expected_after)}"
    return before, after


def _describe_confidence(campaign: Campaign, index: int | None, confidence: float | None) -> str:
    if confidence is None:
        return ""
    if index is None:
        return f"{confidence:.0%} sure"
    return f"{confidence:.0%} {campaign.class_names.get(index, f'class {index}')}"
