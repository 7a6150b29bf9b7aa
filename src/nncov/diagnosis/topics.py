"""Names the topics of a group of prompts by their words.

One gap often holds several topics, which have only their absence from the suite in common. So its members are
clustered by their features first. This describes a confirmed group, and tests nothing.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.metrics import silhouette_score

MAX_TOPICS = 6
MAX_PROMPTS = 2000
_MIN_TOPIC_PROMPTS = 8
_MIN_SILHOUETTE = 0.1
_WORDS_NAMED = 4
# A word names a topic if its share of the topic's prompts is at least this, and this many times its share elsewhere.
_MIN_WORD_SHARE = 0.15
_MIN_WORD_RATIO = 4
_MIN_WORD_PROMPTS = 3
_MIN_NAMED_SHARE = 0.5


def describe_topics(features: np.ndarray, words: Sequence[set[str]], suite_words: Sequence[set[str]]) -> str | None:
    """Describe a group by the words of each of its topics. Return None if words mark less than half of it.

    Args:
        features: The stored features of the group's prompts.
        words: The distinct words of each of them.
        suite_words: The same for the prompts that the group is compared with.
    """
    clusters = _cluster(features)
    suite_counts = Counter(word for prompt in suite_words for word in prompt)
    topics = []
    marked = 0
    for cluster, size in Counter(clusters.tolist()).most_common():
        inside = [prompt for prompt, own in zip(words, clusters, strict=True) if own == cluster]
        counts = Counter(word for prompt in inside for word in prompt if _has_content(word))
        shares = {word: count / size for word, count in counts.items() if count >= _MIN_WORD_PROMPTS}
        telling = [
            word
            for word, share in shares.items()
            if share >= max(_MIN_WORD_SHARE, _MIN_WORD_RATIO * suite_counts[word] / len(suite_words))
        ]
        named = sorted(telling, key=lambda word: (-shares[word], word))[:_WORDS_NAMED]
        if named:
            topics.append((", ".join(f"'{word}'" for word in named), size / len(words)))
            marked += sum(not prompt.isdisjoint(named) for prompt in inside)
    if marked < _MIN_NAMED_SHARE * len(words):
        return None
    if clusters.max() == 0:
        return f"about {topics[0][0]}"
    return "about " + "; ".join(f"{named} ({share:.0%} of the gap)" for named, share in topics)


def _has_content(word: str) -> bool:
    return len(word) > 1 and word.partition("'")[0] not in ENGLISH_STOP_WORDS


def _cluster(features: np.ndarray) -> np.ndarray:
    """Return each prompt's cluster, for the number of clusters that stand apart best. It may be one."""
    points = features.astype(np.float32)
    points = (points - points.mean(0)) / (points.std(0) + 1e-6)
    best = np.zeros(len(points), dtype=int)
    best_score = _MIN_SILHOUETTE
    distinct = len(np.unique(points, axis=0))
    for count in range(2, min(MAX_TOPICS, distinct // _MIN_TOPIC_PROMPTS) + 1):
        clusters = KMeans(count, n_init=3, random_state=0).fit_predict(points)
        score = silhouette_score(points, clusters)
        if score > best_score and np.bincount(clusters).min() >= _MIN_TOPIC_PROMPTS:
            best = clusters
            best_score = score
    return best
