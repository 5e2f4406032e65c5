import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from smallfirst.encoders.ngrams import WINDOW_CHARACTERS, Ngrams, split_words

TEXTS = ["My card, my CARD!", "the card is lost", "lost my way", "", "我的卡丢了", "我的卡", "is the way lost? the way"]


def words(text):
    tokens = split_words(text)
    return [(token,) for token in tokens] + [tuple(tokens[start : start + 2]) for start in range(len(tokens) - 1)]


def runs(text):
    line = f" {' '.join(split_words(text))} "
    return [line[start : start + size] for size in (2, 3, 4) for start in range(len(line) - size + 1)]


def test_similarities_match_scikit_learn():
    expected = 0
    for analyzer in (words, runs):
        features = TfidfVectorizer(analyzer=analyzer, sublinear_tf=True).fit_transform(TEXTS).toarray()
        expected = expected + features @ features.T / 2
    features = Ngrams.fit(TEXTS).encode(TEXTS).features
    np.testing.assert_allclose((features @ features.T).toarray(), expected, atol=1e-6)


def test_a_row_does_not_depend_on_its_batch():
    ngrams = Ngrams.fit(TEXTS)
    alone = np.concatenate([ngrams.encode([text]).features.toarray() for text in TEXTS])
    np.testing.assert_array_equal(ngrams.encode(TEXTS).features.toarray(), alone)


def test_the_hashes_that_saved_students_hold_never_change():
    assert Ngrams.fit(["a", "a"]).hashes.tolist() == [1376354418, 2414615903, 2654460455, 3930412785]


def test_odd_inputs():
    ngrams = Ngrams.fit(TEXTS, max_features=5)
    counted = ngrams.encode(["\ud83d", "a" * (WINDOW_CHARACTERS + 1), "two words"])
    assert counted.features.shape == (3, 5)
    assert (counted.overlong.tolist(), counted.words.tolist()) == ([False, True, False], [1, 2, 2])
    assert ngrams.encode([]).features.shape == (0, 5)


def test_unknown_ngrams_shorten_a_row():
    features = Ngrams.fit(TEXTS).encode(["the card is lost", "the card is zzyzx", "qq"]).features
    known, partly_known, unknown = features.power(2).sum(axis=1)
    assert (round(known, 5), unknown) == (1, 0)
    assert 0.2 < partly_known < 0.8
