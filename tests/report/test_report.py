"""The report, in a real browser."""

import base64
import json
import re
from html import unescape

import matplotlib.image
import numpy as np
import pytest

import smallfirst as sf
from smallfirst.evaluation.diagnostics import LengthBias, relative_costs
from tests.support.browser import browse, needs_browser
from tests.support.helpers import imported, simulated

pytestmark = pytest.mark.slow

HOSTILE = '<script>document.title="owned"</script><img src=x onerror=alert(1)> $x^$ {{ 7*7 }}'

# Runs in a copy of the page without its content policy, so that only the escaping protects it.
PROBE = """<script>addEventListener("load", () => { document.body.dataset.found = JSON.stringify({
  title: document.title, heading: document.querySelector("h1").textContent, scripts: document.scripts.length,
  widths: [...document.images].map(image => image.naturalWidth), text: document.querySelector("dd").textContent,
  shades: [...document.querySelectorAll(".token")].map(token => getComputedStyle(token).backgroundColor),
  sideways: document.documentElement.scrollWidth > innerWidth }) })</script>"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    lines = simulated(900)
    for line in lines:
        small = line["outputs"].pop("small")
        line["outputs"] = {HOSTILE: {**small, "tokens": [HOSTILE] * len(small["logprobs"])}, **line["outputs"]}
        line["prompt"] = HOSTILE + line["id"]
    sf.compare(imported(folder, lines), runs=1, report=folder / "report.html")
    return folder / "report.html"


def test_the_page_needs_no_other_file_and_its_figures_can_be_saved(report):
    addresses = re.findall(r'\b(?:src|srcset|href)="([^"]*)"', report.read_text())
    assert len(addresses) == 25
    starts = {base64.b64decode(address.partition(";base64,")[2])[:4] for address in addresses}
    assert starts == {b"<?xm", b"%PDF"}


@needs_browser
def test_it_opens_with_the_answer_and_users_text_stays_text(report, tmp_path):
    (tmp_path / "probed.html").write_text(re.sub("<meta http-equiv[^>]*>", "", report.read_text()) + PROBE)
    dom = browse(tmp_path / "probed.html", tmp_path / "profile", "--dump-dom", "--window-size=500,900")
    found = json.loads(unescape(re.search('data-found="([^"]*)"', dom)[1]))
    assert re.fullmatch(r"Recommended: a cascade saves \d\d%", found["heading"])
    assert HOSTILE in found["title"]
    assert found["text"].startswith(HOSTILE)
    assert (found["scripts"], found["sideways"], len(found["widths"])) == (1, False, 5)
    assert min(found["widths"]) > 0
    assert len(set(found["shades"])) > 10


@needs_browser
@pytest.mark.parametrize(("scheme", "brightness"), [(0, 0.1), (1, 0.95)], ids=["dark", "light"])
def test_it_follows_the_colour_scheme(report, tmp_path, scheme, brightness):
    shot = tmp_path / "shot.png"
    browse(report, tmp_path / "profile", f"--screenshot={shot}", f"--blink-settings=preferredColorScheme={scheme}")
    assert matplotlib.image.imread(shot)[..., :3].mean() == pytest.approx(brightness, abs=0.1)


def test_the_figures_numbers(tmp_path):
    lines = simulated(40)
    for number, line in enumerate(lines):
        line["outputs"]["small"] |= {"logprobs": [-0.5] * (number + 1), "quality": 1 - number / 40}
    comparison = sf.compare(imported(tmp_path, lines), rules=["chow-sum"])
    bias = LengthBias(comparison)
    np.testing.assert_allclose(relative_costs(comparison, "chow-sum"), np.linspace(0.1, 1.1, 101))
    np.testing.assert_allclose(bias.by_score_quantile("chow-sum")[1], np.arange(38.5, 0, -4))
    np.testing.assert_allclose(bias.probability_by_position(), [np.exp(-0.5)] * 31)
    assert list(bias.of_deferred("chow-sum", 0.1)) == [37, 38, 39, 40]
    assert bias.quality_by_length(0)[2] == pytest.approx(-1)
