"""Renders the page of a ranking: the first inputs to label, and why each was chosen."""

import base64
from collections import Counter

import numpy as np

from nncov.errors import format_count, option
from nncov.reports.galleries import InputCard
from nncov.reports.pages import render_page
from nncov.reports.summaries import describe_ranked_group, ranking_remarks
from nncov.reports.task_sections import shorten_cell
from nncov.reports.text import format_percent
from nncov.selection.results import Ranking, count_shown_inputs

_METHODS = {
    "gini": "The model is least sure of these inputs, by the Gini impurity of its probabilities.",
    "confidence": "The model is least sure of these inputs, by its own confidence.",
    "margin": "For these inputs, the model's first choice has the smallest lead over its second.",
    "entropy": "The model is least sure of these inputs, by the entropy of its probabilities.",
    "dsa": "These inputs lie farthest from the training inputs of their class, against the distance to the next class.",
    "lsa": "These inputs are the least likely under the training inputs of their class.",
    "mdsa": "These inputs lie farthest from the centre of the training inputs of their class.",
    "coverage": "Each of these inputs covers the most that no input before it covers.",
    "random": "These inputs were drawn at random.",
    "gaps": "These are typical of the kinds of input that the labelled data lacks, or on which the model often fails.",
}


def ranking_page(ranking: Ranking, top: int | None) -> str:
    """Render the first `top` inputs of a ranking. Those of one gap or slice are shown together."""
    cards = _make_cards(ranking, count_shown_inputs(top))
    numbers = ranking.group_numbers or (None,) * len(cards)
    sections = []
    for number, group in enumerate(ranking.groups):
        members = [card for card, card_number in zip(cards, numbers, strict=False) if card_number == number]
        if members:
            reason = describe_ranked_group(group, ranking._run)
            lead = f"{reason} Label these {len(members):,} of its {group.size:,} first."
            sections.append((ranking.name_group(number), lead, members))
    others = [card for card, number in zip(cards, numbers, strict=False) if number is None]
    if others and ranking.by == "gaps":
        sections.append(("Other inputs", "These are in no gap or slice. The model is least sure of them.", others))
    elif others:
        sections.append(("", "", others))
    remarks = ranking_remarks(ranking)
    if any(card.image for card in cards) and not all(card.image for card in cards):
        remarks.insert(0, f"A run keeps few images. To see them all, rank with {option('model')} and {option('test')}.")
        sections = [
            (heading, lead, sorted(members, key=lambda card: not card.image)) for heading, lead, members in sections
        ]
    return render_page(
        "ranking.html",
        title=f"The first {len(cards):,} of {format_count(len(ranking.order), 'input')} to label",
        method=_METHODS[ranking.by] if ranking.groups or ranking.by != "gaps" else "",
        remarks=remarks,
        ranking=ranking,
        sections=sections,
    )


def _make_cards(ranking: Ranking, count: int) -> list[InputCard]:
    """Make a card for each of the first inputs, with its rank, the prediction and what it was ranked by."""
    run = ranking._run
    table = run.table
    copy_counts = Counter(ranking.copy_of.values())
    cards = []
    for position, index in enumerate(ranking.order[:count]):
        row = int(np.searchsorted(table.index, index))
        lines = [f"rank {position + 1}"]
        _, predicted = run._describe_row(row)
        if predicted:
            lines.append(f"model: {shorten_cell(predicted)}")
        if "confidence" in table.scores and not np.isnan(table.scores["confidence"][row]):
            lines.append(f"{format_percent(table.scores['confidence'][row], 0)} sure")
        score = ranking.scores[position]
        if np.isnan(score):
            lines.append("has no score")
        elif ranking.by == "coverage":
            lines.append(f"covers {score:,.0f} more")
        elif ranking.by not in ("gaps", "random", "confidence"):
            lines.append(f"{ranking.by} {score:.3g}")
        if index in ranking.copy_of:
            lines.append(f"nearly equals #{ranking.copy_of[index]}")
        elif copy_counts[index]:
            lines.append(f"1 of {copy_counts[index] + 1:,} copies")
        thumbnail = ranking._thumbnails.get(index)
        image = base64.b64encode(thumbnail).decode() if thumbnail else None
        cards.append(InputCard(index, table.names[row] if table.names else None, image, lines))
    return cards
