"""Made-up tickets whose words mostly tell their topic, and models of them that take no time."""

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

TOPICS = {"billing": 0.6, "delivery": 0.3, "fraud": 0.1}


def tickets(rows, seed=0, clarity=0.45):
    """Each has a `text` and its `topic`. A share `clarity` of its words are the topic's own."""
    random = np.random.default_rng(seed)
    made = []
    for topic in random.choice(list(TOPICS), rows, p=list(TOPICS.values())).tolist():
        about = np.where(random.random(6) < clarity, topic, random.choice(list(TOPICS), 6))
        text = " ".join(f"{name[:3]}{chr(97 + random.integers(12))}" for name in about)
        made.append({"text": f"{text} {random.integers(10**6)}", "topic": topic})
    return made


def trained_pipeline(seed=99):
    rows = tickets(600, seed)
    pipeline = make_pipeline(CountVectorizer(token_pattern="[a-z]+"), LogisticRegression())
    return pipeline.fit([row["text"] for row in rows], [row["topic"] for row in rows])


def shouting(text):
    """A classifier for `python:` to import."""
    counts = {topic.upper(): text.count(topic[:3]) + 0.1 for topic in TOPICS}
    return {topic: count / sum(counts.values()) for topic, count in counts.items()}
