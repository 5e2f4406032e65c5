import json

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from sklearn.covariance import LedoitWolf

import smallfirst as sf
from smallfirst.core.request import Request
from smallfirst.proxies.losses import LOSSES, SoftRank
from smallfirst.proxies.novelty import Novelty
from smallfirst.proxies.proxy_head import MEMBERS, ProxyHead, batched
from smallfirst.proxies.state_cache import state_cache
from smallfirst.recording.reader import RecordingReader
from tests.support.helpers import cli, imported, read_lines, write_lines
from tests.support.tiny_models import SMALL, tiny_model

pytestmark = pytest.mark.slow
WORDS = ["river", "bridge", "sky", "blue", "week"]


def lines(rows, seed=0):
    """The small model does well in proportion to how often the prompt says "river"."""
    random, found = np.random.default_rng(seed), []
    for number in range(rows):
        share = random.random()
        prompt = " ".join(random.choice(WORDS, 20, p=[share, *[(1 - share) / 4] * 4]))
        small = {"quality": prompt.count("river") / 20, "logprobs": [-10 + 5 * share], "seconds": 0.1}
        outputs = {"small": small, "large": {"quality": 0.9, "seconds": 1.0}}
        found.append({"id": f"q{number}", "prompt": prompt, "topic": number // 10, "outputs": outputs})
    return found


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    recording = imported(folder, lines(300))
    targets = ["--target", "quality", "--target", "confidence", "--target", "gain"]
    flags = ["-m", "small", "-m", "large", *targets, "--encoder", tiny_model("bert-regressor"), "--group", "topic"]
    return folder / "p", recording.path, cli("proxy", "fit", recording.path, *flags, "-o", folder / "p", "--json")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("scale", [0.5, 4])
def test_the_soft_ranks_gradient_matches_finite_differences(seed, scale):
    values = torch.randn(12, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) * scale
    assert torch.autograd.gradcheck(SoftRank.apply, values.requires_grad_())
    np.testing.assert_allclose(SoftRank.apply(values * 1e5).detach(), scipy.stats.rankdata(values.detach()), atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_prefers_the_truth_and_is_finite_on_equal_values(name):
    targets = torch.randn(32, generator=torch.Generator().manual_seed(0))
    assert LOSSES[name](targets, targets) < LOSSES[name](targets.roll(1), targets)
    for predicted, wanted in [(targets, torch.ones(32)), (torch.ones(32), targets), (torch.ones(32), torch.ones(32))]:
        predicted = predicted.clone().requires_grad_()
        loss = LOSSES[name](predicted, wanted)
        loss.backward()
        assert loss.isfinite()
        assert predicted.grad.isfinite().all()


def test_the_correlation_losses_are_scipys():
    predicted, noise = torch.randn(2, 200, generator=torch.Generator().manual_seed(0))
    targets = (predicted + noise).exp()
    assert -LOSSES["pearson"](predicted, targets) == pytest.approx(
        scipy.stats.pearsonr(predicted, targets)[0], abs=1e-5
    )
    assert -LOSSES["spearman"](predicted, targets) == pytest.approx(
        scipy.stats.spearmanr(predicted, targets)[0], abs=0.02
    )


@pytest.mark.parametrize("pooling", ["mean", "attention"])
def test_padding_changes_no_prediction(pooling):
    torch.manual_seed(0)
    head, rows = ProxyHead(16, pooling, "softmax").eval(), [torch.randn(3, 16), torch.randn(9, 16)]
    if head.query is not None:
        torch.nn.init.normal_(head.query)
    together = head(*batched(rows, [3, 9]))
    assert together.shape == (MEMBERS, 2)
    torch.testing.assert_close(together[:, :1], head(*batched(rows[:1], [3])))


def test_a_proxy_predicts_unseen_rows_in_the_targets_own_units(fitted, tmp_path):
    proxy, _, result = fitted
    assert result.json["held_out_rows"] == pytest.approx(60, abs=5)  # a fifth, to half a group
    assert all(found["spearman"] > 0.85 and found["pearson"] > 0.85 for found in result.json["targets"].values())
    assert "not teacher-forced, so confidence is that of the decoded output" in result.err
    others = lines(100, seed=1)
    assert (
        cli("proxy", "score", proxy, write_lines(tmp_path / "in.jsonl", others), "-o", tmp_path / "out.jsonl").status
        == 0
    )
    scored = read_lines(tmp_path / "out.jsonl")
    for name, key in (("quality", "quality"), ("confidence", "logprobs")):
        truth = np.ravel([line["outputs"]["small"][key] for line in others])
        assert np.abs([line[name] for line in scored] - truth).mean() < 0.4 * truth.std()
    assert {"id": "q7", **sf.Proxy.load(proxy)(others[7]["prompt"])} == pytest.approx(scored[7], abs=1e-4)


@pytest.mark.parametrize(("pooling", "loss"), [("attention", "pearson"), ("mean", "mae")])
def test_other_poolings_and_losses_learn(fitted, pooling, loss):
    proxy = sf.Proxy.fit(
        fitted[1], ["small"], ["quality"], encoder=tiny_model("bert-regressor"), pooling=pooling, loss=loss
    )
    assert proxy.to_dict()["targets"]["quality"]["pearson"] > 0.85


def test_a_long_text_is_read_to_its_end(fitted):
    encoder, start = sf.Proxy.load(fitted[0]).predictor.encoder, "sky blue " * 700
    texts = [start + "river", start + "bridge", "sky " * 40_000]
    found = dict(encoder.encode([Request(text) for text in texts]))
    assert len(found[0]) == len(encoder.tokenizer(texts[0]).input_ids) > 1024
    assert not torch.allclose(found[0][-1], found[1][-1], atol=0.1)
    assert "at most 32,768 tokens" in found[2]


@pytest.mark.parametrize("target", ["quality", "gain"])
def test_filter_keeps_the_best_rows_whole_and_in_order(fitted, tmp_path, target):
    rows = lines(100, seed=2)
    summary = sf.Proxy.load(fitted[0]).filter(
        [*rows, {"prompt": ""}], tmp_path / "kept.jsonl", keep_best=0.3, target=target
    )
    kept = read_lines(tmp_path / "kept.jsonl")
    assert (summary.written, summary.errors) == (30, 1)
    assert kept == [row for row in rows if row in kept]
    assert np.mean([row["outputs"]["small"]["quality"] for row in kept]) > 0.75


def test_the_report_and_compare_use_only_unseen_rows(fitted, tmp_path):
    proxy, recording, fit = fitted
    foreign = write_lines(tmp_path / "skies.jsonl", [one for one in lines(300, 3) if "river" not in one["prompt"]])
    report = cli("proxy", "report", proxy, recording, "--ood", foreign, "--report", tmp_path / "r.html", "--json").json
    assert report["rows"] == fit.json["held_out_rows"]
    assert report["targets"]["quality"]["spearman"] == pytest.approx(
        fit.json["targets"]["quality"]["spearman"], abs=0.01
    )
    assert report["ood"]["skies"]["auroc"] > 0.75
    filtering, allocation = report["filtering"], report["allocation"]
    assert filtering["random"] == pytest.approx([filtering["oracle"][0]] * 91)
    assert filtering["random"][50] + 0.15 < filtering["proxy: quality"][50] <= filtering["oracle"][50] + 1e-9
    # The model's own confidence pays for the small model on every input, and a router does not.
    assert [allocation[name]["costs"][-1] for name in ("model's confidence", "random")] == pytest.approx([1.1, 1])
    assert "The proxy predicts quality" in (tmp_path / "r.html").read_text()
    assert "50% removed" in cli("proxy", "report", proxy, recording).out
    compared = cli(
        "compare", recording, "--proxy", proxy, "--rule", "chow-sum", "--report", tmp_path / "c.html", "--json"
    ).json
    assert compared["rows"] == report["rows"]
    assert compared["rules"]["proxy"]["apgr"] == pytest.approx(allocation["proxy: gain"]["apgr"])


def test_teacher_forcing_matches_a_plain_forward_pass(tmp_path):
    rows = [
        {"prompt": "Translate to German: The house is small.", "reference": "Das Haus ist klein."},
        {"prompt": "Hi", "reference": "Hallo"},
    ]
    other = "google-t5/t5-small"
    sf.record(
        rows, [SMALL], tmp_path / "r", teacher_force=True, ensemble=[other], precision="float32", max_new_tokens=2
    )
    reader = RecordingReader(tmp_path / "r")
    found = reader.table(reader.manifest.models[0].uncertainty).to_pylist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    models = [transformers.AutoModelForSeq2SeqLM.from_pretrained(name) for name in (SMALL, other)]
    for row, stored in zip(rows, found, strict=True):
        inputs = tokenizer(row["prompt"], text_target=row["reference"], return_tensors="pt")
        results = [model(**inputs) for model in models]
        members = [result.logits[0].softmax(-1).detach().double().numpy() for result in results]
        entropies = [scipy.stats.entropy(one, axis=1).mean() for one in (*members, np.mean(members, axis=0))]
        expected = [-results[0].loss.item(), entropies[0], entropies[2] - np.mean(entropies[:2])]
        assert [stored[name] for name in ("confidence", "entropy", "mutual_information")] == pytest.approx(
            expected, abs=1e-3
        )
    with pytest.raises(sf.SmallfirstError, match="does not share the vocabulary"):
        sf.record(rows, [SMALL], tmp_path / "r", ensemble=[tiny_model("gpt2")], max_new_tokens=2)


def test_an_ensembles_uncertainty_is_imitated_and_is_a_rival_out_of_domain(tmp_path):
    rows = [{"prompt": line["prompt"], "reference": line["prompt"][:20]} for line in lines(40)]
    model = tiny_model("gpt2")
    sf.record(
        rows,
        [model],
        tmp_path / "r",
        teacher_force=True,
        ensemble=[tiny_model("olmo")],
        max_new_tokens=3,
        metric="chrf",
    )
    proxy = sf.Proxy.fit(
        tmp_path / "r", [model], ["mutual-information", "quality"], encoder=tiny_model("bert-regressor")
    )
    foreign = write_lines(
        tmp_path / "other.jsonl", [{"prompt": f"Is {n} odd?", "reference": "yes " * n} for n in range(1, 9)]
    )
    report = proxy.report(tmp_path / "r", ood=[foreign])
    assert proxy.to_dict()["targets"]["mutual-information"]["along"] == "reference"
    assert report.ood["other"]["auroc"] == report.ood["other"]["by"]["proxy: mutual-information"]
    assert report.ood["other"]["targets"]["mutual-information"]["spearman"] is not None
    assert report.seconds["ensemble's mutual information"] > report.seconds["model's confidence"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "entropy"], "record with --teacher-force"),
        (["--target", "gain"], "two models"),
        (["--target", "wer"], "--metric wer"),
        (["--target", "qualty"], "Did you mean 'quality'?"),
        (["--target", "quality", "--pooling", "max"], "Unknown pooling 'max'"),
    ],
)
def test_mistakes_get_status_2(fitted, tmp_path, arguments, message):
    result = cli("proxy", "fit", fitted[1], "-m", "small", "-o", tmp_path / "p", *arguments)
    assert result.status == 2
    assert message in result.err


def test_a_damaged_or_newer_proxy_gets_a_message(fitted, tmp_path):
    sf.Proxy.load(fitted[0]).save(tmp_path / "p")
    file = tmp_path / "p" / "proxy.json"
    saved = json.loads(file.read_text())
    for change, message in [
        ({"format_version": 2}, "newer"),
        ({"width": 8}, "does not match"),
        ({"pooling": 1}, "damaged"),
    ]:
        file.write_text(json.dumps(saved | change))
        with pytest.raises(sf.SmallfirstError, match=message):
            sf.Proxy.load(tmp_path / "p")


def test_score_finishes_what_a_stop_left_and_refuses_another_proxy(fitted, tmp_path):
    proxy, out = sf.Proxy.load(fitted[0]), tmp_path / "out.jsonl"
    whole = proxy.score(lines(200, seed=2), out).path.read_bytes()
    out.write_bytes(whole[: len(whole) // 2])
    assert proxy.score(lines(200, seed=2), out).rows == 200
    assert read_lines(out) == [pytest.approx(json.loads(line), abs=1e-5) for line in whole.splitlines()]
    proxy.predictor.arrays["gain.offset"] = proxy.predictor.arrays["gain.offset"] + 1
    with pytest.raises(sf.SmallfirstError, match="another proxy"):
        proxy.score(lines(200, seed=2), out)


def test_novelty_is_the_mahalanobis_distance_and_tells_foreign_inputs(fitted, tmp_path):
    with state_cache(200, pooled=True) as cache:
        states = torch.randn(200, 1, 4, generator=torch.Generator().manual_seed(0)) @ torch.ones(4, 4).tril()
        for row, own in enumerate(states):
            cache.put(row, own)
        found = Novelty.fit(cache, np.arange(200))(*cache.batch(np.arange(200)))[0]
    squares = LedoitWolf().fit(states[:, 0].numpy()).mahalanobis(states[:, 0].numpy())
    np.testing.assert_allclose(found, np.sqrt(squares / squares.mean()), rtol=1e-3)
    proxy = sf.Proxy.fit(fitted[1], ["small"], ["quality", "novelty"], encoder=tiny_model("bert-regressor"))
    proxy.save(tmp_path / "p")
    foreign = write_lines(tmp_path / "foreign.jsonl", [{"prompt": f"yes no {n} " * 7} for n in range(20)])
    report = sf.Proxy.load(tmp_path / "p").report(fitted[1], ood=[foreign], report=tmp_path / "p.html")
    assert (report.ood["foreign"]["auroc"], list(report.targets)) == (1, ["quality"])
