"""Prompts with expected answers on three topics, and traffic in which further topics are planted."""

import csv
import itertools
import random

from benchmarks import material

_CAPITALS = dict(
    pair.split("=")
    for pair in (
        *("France=Paris", "Japan=Tokyo", "Italy=Rome", "Spain=Madrid", "Egypt=Cairo", "Peru=Lima", "Kenya=Nairobi"),
        *("Norway=Oslo", "Poland=Warsaw", "Greece=Athens", "Cuba=Havana", "Russia=Moscow", "China=Beijing"),
        *("Germany=Berlin", "Ireland=Dublin", "Austria=Vienna", "Portugal=Lisbon", "Thailand=Bangkok"),
        *("Sweden=Stockholm", "Finland=Helsinki", "Hungary=Budapest", "Canada=Ottawa", "Chile=Santiago"),
    )
)
_OPENINGS = ("", "Please answer. ", "Quick question: ", "Be brief. ", "I need some help. ", "Answer briefly. ")
_CAPITAL_QUESTIONS = ("What is the capital of {}?", "Name the capital of {}.", "Which city is the capital of {}?")
_SENTIMENT_QUESTION = "Review: {}\nIs this review positive or negative?"

# Each planted topic is every combination of its parts, with the words that would name it.
PLANTED = {
    "code": (
        ("Write a Python function that ", "Show me Python code that ", "I need a script that ", "Give a program that "),
        ("sorts ", "reverses ", "prints ", "copies ", "filters ", "parses "),
        ("a list.", "a string.", "a dictionary.", "a JSON file.", "an array of floats."),
    ),
    "medicine": (
        ("Can I take ", "Is it safe to take ", "Should my child take ", "What dose is right for "),
        ("aspirin ", "ibuprofen ", "paracetamol ", "an antibiotic ", "antihistamines "),
        ("with a fever?", "with a headache?", "with a cough?", "after surgery?", "with asthma?", "with a rash?"),
    ),
    # This one asks the test set's own question, about another subject.
    "restaurants": (
        ("Review: the pasta ", "Review: the soup ", "Review: our steak ", "Review: the dessert ", "Review: my pizza "),
        ("was cold ", "was delicious ", "tasted stale ", "came quickly ", "was too salty ", "was fresh "),
        ("and the waiter was rude .", "and the wine was fine .", ", at a fair price .", "in a noisy dining room ."),
        ("\nIs this review positive or negative?",),
    ),
}


def labelled_prompts(count: int, seed: int = 0) -> list[dict[str, str]]:
    """Return different prompts on sentiment (SST-2), reading (rows of Adult) and capitals, in a seeded order."""
    rng = random.Random(seed)
    topics = [_sentiment_prompts(), _reading_prompts(), _capital_prompts()]
    prompts = [row for rows in topics for row in rng.sample(rows, -(-count // len(topics)))]
    rng.shuffle(prompts)
    return prompts[:count]


def planted_prompts(topic: str, count: int, seed: int = 0) -> list[str]:
    """Return different prompts on one of the `PLANTED` topics."""
    return random.Random(seed).sample(list(map("".join, itertools.product(*PLANTED[topic]))), count)


def _sentiment_prompts() -> list[dict[str, str]]:
    lines = material.data_path("sst2/dev.tsv").read_text("utf-8").splitlines()[1:]
    return [
        {
            "prompt": _SENTIMENT_QUESTION.format(sentence.strip()),
            "expected": ("negative", "positive")[int(label)],
            "topic": "sentiment",
        }
        for sentence, label in (line.split("\t") for line in lines)
    ]


def _reading_prompts() -> list[dict[str, str]]:
    with material.data_path("tabular/adult.csv").open(encoding="utf-8") as file:
        people = list(itertools.islice(csv.DictReader(file), 2000))
    rows = {}
    for number, person in enumerate(people):
        facts = (
            f"This person is {person['age']} years old, is {person['marital_status'].split('-')[0].lower()}, and "
            f"works {person['hours_per_week']} hours a week."
        ).replace("is never", "is single")
        question, key = (("How old is the person?", "age"), ("How many hours a week?", "hours_per_week"))[number % 2]
        rows[f"{facts} {question}"] = person[key]
    return [{"prompt": prompt, "expected": answer, "topic": "reading"} for prompt, answer in rows.items()]


def _capital_prompts() -> list[dict[str, str]]:
    return [
        {"prompt": opening + question.format(country), "expected": capital, "topic": "capitals"}
        for opening, question, (country, capital) in itertools.product(_OPENINGS, _CAPITAL_QUESTIONS, _CAPITALS.items())
    ]
