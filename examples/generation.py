"""Score a language model's answers, and find typing errors that change them: python examples/generation.py"""

import nncov

model = nncov.load_model("hf:google/flan-t5-small")
reviews = {
    "a charming and often moving journey": "positive",
    "painfully tedious from beginning to end": "negative",
    "the actors deserved a better script": "negative",
    "surprisingly clever, and beautifully filmed": "positive",
    "hardly a masterpiece, but enjoyable enough": "positive",
    "a predictable story with forgettable characters": "negative",
}
prompts = [
    {"prompt": f"Review: {review}\nIs this review positive or negative?", "expected": sentiment}
    for review, sentiment in reviews.items()
]

run = nncov.measure(model, prompts, max_new_tokens=4)
print(f"Exact match: {run.metrics['exact_match']:.0%}")

campaign = nncov.fuzz(model, prompts, max_new_tokens=4, budget=30, guide="none")
print(f"Typing errors changed the answer to {campaign.seeds_broken} of {campaign.seeds} prompts.")
