"""A gap among prompts is named by the words of each of its topics."""

import numpy as np

from nncov.diagnosis.topics import describe_topics

SUITE = [{"please", "the", "film", "review"}] * 50


def test_each_cluster_is_named_by_its_own_words_and_not_by_common_ones():
    features = np.random.default_rng(0).normal(size=(40, 20))
    features[:30] += 8
    words = [{"please", "that", "python", "code"}] * 30 + [{"please", "the", "fever"}] * 10
    expected = "about 'code', 'python' (75% of the gap); 'fever' (25% of the gap)"
    assert describe_topics(features, words, SUITE) == expected


def test_one_topic_is_not_divided_and_a_group_without_telling_words_is_not_named():
    features = np.random.default_rng(0).normal(size=(40, 100))
    assert describe_topics(features, [{"please", "fever"}] * 40, SUITE) == "about 'fever'"
    assert describe_topics(features, [{"please", f"word{row}"} for row in range(40)], SUITE) is None
