import pytest
import sacrebleu
import torch
import transformers

from smallfirst import SmallfirstError
from smallfirst.metrics.metric_registry import METRICS, make_metric, pick_metric
from tests.support.tiny_models import tiny_model

LABELS = ["A", "B", "C", "D", "yes", "no", "it is not possible to tell"]


def quality(name, text, *references):
    metric = make_metric(name, LABELS)
    return float(metric.quality(metric.score([text], [references]))[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", METRICS)
@pytest.mark.usefixtures("judges")
def test_every_metric_stays_in_range_and_takes_the_best_reference(name):
    models = {"bertscore": ":{}@2", "bleurt": ":{}", "judge": ":fake:longer"}
    metric = make_metric(name + (models[name].format(tiny_model("bert-regressor")) if name in models else ""), LABELS)
    texts = ["the river rose 12 feet", "", "  ", "日本語 <b>{x}</b>", "no " * 900]
    one, other = "the river rose 12 feet", "yes"
    apart = [metric.score(texts, [[reference]] * len(texts)) for reference in (one, other)]
    together = metric.score(texts, [[one, other]] * len(texts))
    assert list(metric.quality(together)) == pytest.approx(list(map(max, *map(metric.quality, apart))), abs=1e-4)
    assert all(0 <= value <= 1 for value in metric.quality(together))
    assert metric.score(texts[:1], [[one]]) == pytest.approx(apart[0][:1], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "text", "reference", "expected"),
    [
        ("exact", "The Eiffel Tower.", "eiffel  tower", 1),
        ("exact", "“Café”", "cafe\u0301", 1),
        ("exact", "#18425.", "18425", 1),
        ("exact", "1,000", "1000", 1),
        ("exact", "", "A", 0),
        ("exact", "the", "A", 0),
        ("exact", "-5", "5", 0),
        ("exact", "3.5", "35", 0),
        ("exact", "C", "C++", 0),
        ("exact", "7", "007", 0),
        ("exact", "?", "!", 0),
        ("json", '{"a": 1.0, "b": [true]}', '{"b":[true],"a":1}', 1),
        ("json", 'Here:\n```json\n{"a": 1}\n```', '{"a": 1}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", '{"a": "1"}', '{"a": 1}', 0),
        ("json", "[1, 2]", "[2, 1]", 0),
        ("json", "{", "{", 0),
        ("f1", "the old stone bridge", "a stone bridge in town", 4 / 7),
        ("f1", "", "bridge", 0),
        ("choice", "b", "B", 1),
        ("choice", "(C) Paris", "C", 1),
        ("choice", "A good guess is D.", "D", 1),
        ("choice", "B is tempting, but the answer is C", "C", 1),
        ("choice", "No, it is not.", "no", 1),
        ("choice", "it is not possible to tell", "no", 0),
        ("choice", "nobody knows", "no", 0),
        ("number", "So she makes $1,250.00.", "9 * 2 = <<9*2=18>>18\n#### 1250", 1),
        ("number", "3,5", "3.50", 1),
        ("number", "1.234,5", "1234.5", 1),
        ("number", "65739", "65\u00a0739", 1),
        ("exact", "65739", "\uff16\uff15\u202f739", 1),
        ("number", "0,125", "1/8", 1),
        ("number", "-$4", "-4", 1),
        ("number", "pages 3-4", "4", 1),
        ("number", "-4", "4", 0),
        ("number", "none", "0", 0),
        ("chrf", "", "", 1),
    ],
)
def test_known_values(name, text, reference, expected):
    assert quality(name, text, reference) == pytest.approx(expected)


def test_chrf_is_sacrebleus():
    text, references = "Le chat est sur le tapis", ["Le chat dort sur le tapis.", "Un chat"]
    assert quality("chrf", text, *references) == pytest.approx(sacrebleu.sentence_chrf(text, references).score / 100)


@pytest.mark.slow
def test_bertscore_follows_the_published_method():
    name = "FacebookAI/roberta-base"
    try:
        tokenizer, model = (
            transformers.AutoTokenizer.from_pretrained(name),
            transformers.AutoModel.from_pretrained(name),
        )
    except OSError:
        pytest.skip(f"{name} does not download here")
    text, reference = "It is freezing today.", "The weather is cold today, and the river has ice on it."
    with torch.no_grad():
        ours, theirs = (
            model(**tokenizer(" " + one, return_tensors="pt"), output_hidden_states=True).hidden_states[10][0]
            for one in (text, reference)
        )

    def matched(tokens, among):
        return sum(torch.cosine_similarity(token[None], among).max() for token in tokens[1:-1]) / (len(tokens) - 2)

    expected = float(2 / (1 / matched(ours, theirs) + 1 / matched(theirs, ours)))
    found = make_metric("bertscore").score([text, reference, ""], [[reference]] * 3)
    assert found == pytest.approx([expected, 1, 0], abs=1e-5)


@pytest.mark.slow
def test_bleurt_reads_the_reference_first():
    folder = tiny_model("bert-regressor")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("the river", "it rained", return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits.item()
    found = make_metric(f"bleurt:{folder}").score(["it rained", "a longer text than that"], [["the river"], ["sky"]])
    assert found[0] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(SmallfirstError, match="not a BLEURT checkpoint"):
        make_metric(f"bleurt:{tiny_model('llama-chat')}").score(["a"], [["b"]])


def test_a_users_function_declares_its_range(tmp_path, monkeypatch):
    (tmp_path / "my_metrics.py").write_text(
        "def errors(text, references):\n    return abs(len(text) - len(references[0]))\nerrors.range = (10, 0)\n"
    )
    monkeypatch.chdir(tmp_path)
    assert quality("my_metrics:errors", "abc", "a") == pytest.approx(0.8)
    with pytest.raises(SmallfirstError, match="outside its range of 10 to 0"):
        quality("my_metrics:errors", "a" * 20, "a")
    with pytest.raises(SmallfirstError, match="Cannot import my_metrics:absent"):
        make_metric("my_metrics:absent")


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        (["1", "2.5", "-3"], "number"),
        (["007", "120"], "exact"),
        (["yes", "no"] * 5, "choice"),
        (["Paris", "New York", "Rome"], "exact"),
        (["in the spring of that year", "by the old stone bridge"], "f1"),
        (["It rained all week, and the river rose above the old bridge."], "chrf"),
    ],
)
def test_the_metric_is_picked_from_the_references(references, expected):
    assert pick_metric([[one] for one in references])[0] == expected
