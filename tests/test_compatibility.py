"""The names that the manual shows. To remove, rename or reorder one takes an upgrade step in the changelog."""

import inspect
import json
import re
from pathlib import Path

import httpx2
import pytest
import typer

import smallfirst as sf
from smallfirst.cli.main import app
from tests.support.helpers import cli
from tests.support.serving import serving, sums_cascade
from tests.support.upstream import Upstream, doubt

STORED = Path(__file__).parent / "formats" / "1"
PUBLIC = {name: getattr(sf, name) for name in sf.__all__}  # loaded before Ray replaces `print`, which is a default

# Each lambda stands for its signature.
CALLS = {
    "record": lambda data, models, out, *, task=None, template=None, reference=None, metric=None, shots=None,
    choices=None, limit=None, max_new_tokens=None, beams=1, precision=None, language=None, embeddings=False,
    teacher_force=False, ensemble=(), max_spend=None, ray=False, config=None, device=None, batch_size=None, seed=0,
    group=None, encoding=None, samples=None, verifier=None, segment=False, timestamps=False: None,
    "answer": lambda data, models, out=None, *, template=None, choices=None, keep=0.95, confidence=0.9, min_recall=None,
    max_spend=None, dry_run=False, student="auto", max_new_tokens=None, config=None, device=None, batch_size=None,
    seed=0, encoding=None, header=None, ray=False: None,
    "show": lambda path: None,
    "import_": lambda file, out, *, metric=None, costs=None, config=None, group=None, encoding=None, answer=(),
    template=None, reference=None, task=None, model=None, since=None: None,
    "export": lambda recording, out, *, inputs=True: None,
    "compare": lambda recording, *, models=None, rules=None, runs=5, recipe="fast", proxy=None, report=None, seed=0,
    group=None: None,
    "fit": lambda recording, *, keep=None, max_drop=None, budget=None, defer=None, confidence=0.9, rule="auto",
    recipe="fast", proxy=None, proxy_cost=None, models=None, seed=0, group=None, distinct=False, student=None,
    tune=None, student_price=None, since=None, min_recall=None, min_precision=None, review=None, volume=None,
    report=None: None,
    "check": lambda cascade, recording, *, split=None, rules=(): None,
    "run": lambda cascade, data, out, *, carry=False, ray=False, config=None, device=None, batch_size=None,
    encoding=None, header=None, rules=(), models=(): None,
    "serve": lambda cascade=None, *, models=None, host="127.0.0.1", port=8000, audit=None, record_to=None, metric=None,
    timeout=30, max_requests=512, max_new_tokens=None, config=None, device=None, batch_size=None, rules=(), allow=(),
    pass_through=(), home=None, database=None, auto=False, keep=None, confidence=None, student=None, retain=None,
    redact=None, webhook=None: None,
    "Home": lambda path, database=None: None,
    "Home.status": lambda self: None,
    "Home.promote": lambda self, task, cascade, *, rules=(): None,
    **dict.fromkeys(("Home.rollback", "Home.pause", "Home.resume"), lambda self, task: None),
    "register_engine": lambda name, engine: None,
    "Cascade.acall": lambda self, input: None,
    "Cascade.abatch": lambda self, inputs: None,
    "demo": lambda out="smallfirst-demo", *, device=None, say=print: None,
    "Recording": lambda path: None,
    "Answer": lambda text, model, deferred, score, cost, error=None, tool_calls=None, probability=None, cues=None: None,
    "Cascade.load": lambda path, *, config=None, device=None, batch_size=None, rules=(): None,
    "Cascade.save": lambda self, path: None,
    "Cascade.__call__": lambda self, input: None,
    "Cascade.batch": lambda self, inputs: None,
    "Cascade.to_dict": lambda self: None,
    "Proxy.fit": lambda recording, models, targets, *, encoder=None, pooling="mean", loss=None, activation="softmax",
    precision="float32", device=None, batch_size=None, seed=0, group=None: None,
    "Proxy.load": lambda path, *, device=None, batch_size=None: None,
    "Proxy.save": lambda self, path: None,
    "Proxy.__call__": lambda self, input: None,
    "Proxy.score": lambda self, data, out, *, ray=False, encoding=None: None,
    "Proxy.filter": lambda self, data, out, *, keep_best, by="count", target=None, encoding=None: None,
    "Proxy.report": lambda self, recording, *, ood=(), report=None, limit=500, seed=0, group=None, encoding=None: None,
    "Proxy.to_dict": lambda self: None,
}  # fmt: skip

# The shortest command that parses, then its other flags. A flag is followed by its default, by `=` alone where it has
# none, by `=...` where it repeats, and by nothing where it is a switch.
HARDWARE = "--device= --batch-size="
COMMANDS = {
    "demo": "-o/--out=smallfirst-demo --device=",
    "record DATA -m M -o R": "-m/--model=... -o/--out= --task= --template= --reference= --metric= --shots= --choices= "
    "--limit= --max-new-tokens= --beams=1 --precision= --language= --embeddings --teacher-force --ensemble=... "
    f"--max-spend= --ray -c/--config= {HARDWARE} --seed=0 --group= --encoding=",
    "import FILE FILE -o R": "-o/--out= --metric= --cost=... -c/--config= --group= --encoding=",
    "export R -o FILE": "-o/--out= --no-inputs",
    "compare R": "-m/--model=... --rule=... --runs=5 --recipe=fast --proxy= --report= --json --seed=0 --group=",
    "fit R -o C": "-o/--out= --keep= --max-drop= --budget= --defer= --confidence=0.9 --rule=auto --recipe=fast "
    "--proxy= --proxy-cost= -m/--model=... --json --seed=0 --group=",
    "check C R": "--split= --json --rule=...",
    "run C DATA -o OUT": f"-o/--out= --carry --ray -c/--config= {HARDWARE} --encoding= --rule=...",
    "serve C": "-m/--model=... --host=127.0.0.1 --port=8000 --audit= --record-to= --metric= --timeout=30 "
    f"--max-requests=512 --max-new-tokens= -c/--config= {HARDWARE} --rule=...",
    "serve -m M": "-m/--model=... --home= --database= --auto --keep= --confidence= --student= --retain= --redact= "
    "--webhook= --pass-through=... --allow=...",
    "answer DATA -m M": "-m/--model=... -o/--out= --template= --choices= --keep=0.95 --confidence=0.9 --min-recall=... "
    "--max-spend= --dry-run --student=auto --header= --ray --json",
    "fit R -o C --tune": "--student= --student-price= --since= --distinct --min-recall=... --min-precision=... "
    "--review= --volume= --report=",
    "import FILE -o R": "--answer=... --template= --task=... -m/--model= --since=",
    "record R": "--samples= --verifier= --segment --timestamps",
    "show R": "--json",
    "gateway status --home H": "--home= --database= --json",
    "gateway promote T C --home H": "--home=",
    **{f"gateway {command} T --home H": "--home=" for command in ("rollback", "pause", "resume")},
    "proxy fit R -m M --target T -o P": "-m/--model=... --target=... -o/--out= --encoder= --pooling=mean --loss= "
    f"--activation=softmax --precision=float32 --json {HARDWARE} --seed=0 --group=",
    "proxy score P DATA -o OUT": f"-o/--out= --ray {HARDWARE} --encoding=",
    "proxy filter P DATA -o OUT --keep-best 0.8": f"-o/--out= --keep-best= --by=count --target= {HARDWARE} --encoding=",
    "proxy report P R": f"--ood=... --report= --limit=500 --json {HARDWARE} --seed=0 --group= --encoding=",
}

MEASURED = (
    "quality cost deferral_rate large_quality large_cost rows cost_unit metric agreement_with "
    "missing_signals proxy stages.{model,sees,answers}"
)
FIT_KEYS = (
    "stages.{model,rule,threshold,tie} verdict target.{kind,value,confidence} rows learning_rows rows_needed settings "
    "alternatives.{keep,models}"
)
MODEL_KEYS = "quality cost value"
RULE_KEYS = (
    "auc_df auc_df_interval auc_df_deviation over_random over_random_interval apgr corpus_apgr cpt50 cpt80 auroc "
    "missing_signals curve"
)
COMPARE_KEYS = "small large rows judged metric agreement_with cost_unit measure models rules left_out"
STATUS_KEYS = (
    "answers.{small,large} deferred unfitted recorded dropped faults.{model,fault,count} "
    "saving.{unit,spent,audits,large_alone,share} "
    "drift.{scores,distance,drifted} agreement.{metric,audits,mean,low,high,confidence,promised,promise}"
)
METERS = (
    "{requests,answers,deferred,unfitted,faults,recorded,dropped}_total in_flight request_seconds "
    "saving_{spent,audits,large_alone,share} drift_{distance,drifted} agreement_{audits,mean,low,high}"
)
EASY = next(text for number in range(99) if doubt(text := f"{number} + 1") < 0.3)
HARD = next(text for number in range(99) if doubt(text := f"{number} + 1") > 0.9)


def names(listing):
    """`a b.{c,d}` stands for a, b.c and b.d."""
    words = (re.fullmatch(r"([^{]*)(?:\{(.*)\})?(.*)", word).groups("") for word in listing.split())
    return {start + middle + end for start, choices, end in words for middle in choices.split(",")}


def key_paths(value, path=""):
    if isinstance(value, list):
        return {inner for item in value for inner in key_paths(item, path)}
    if not isinstance(value, dict):
        return set()
    return {inner for key, item in value.items() for inner in (path + key, *key_paths(item, f"{path}{key}."))}


def lacking_keys(value, listing):
    return names(listing) - key_paths(value)


def lacking_attributes(result, listing):
    return {name for name in names(listing) if not hasattr(result, name)}


@pytest.fixture(scope="module")
def cascade(tmp_path_factory):
    """The recording that it was fitted on is `sums`, beside it."""
    with Upstream() as server:
        yield sums_cascade(tmp_path_factory.mktemp("compatibility"), server.url, rule="chow-sum")


@pytest.mark.parametrize("name", CALLS)
def test_a_call_keeps_its_names_positions_and_defaults(name):
    owner, _, method = name.partition(".")
    today = inspect.signature(getattr(PUBLIC[owner], method) if method else PUBLIC[owner]).parameters
    released = inspect.signature(CALLS[name]).parameters
    for position, parameter in enumerate(released.values()):
        kept = today[parameter.name]
        assert kept.kind in (parameter.kind, parameter.POSITIONAL_OR_KEYWORD)
        assert parameter.kind == parameter.KEYWORD_ONLY or list(today).index(parameter.name) == position
        assert parameter.default in (parameter.empty, kept.default), parameter.name
    added = [parameter for parameter in today.values() if parameter.name not in released]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    assert not [new.name for new in added if new.default is new.empty and new.kind not in variadic]


@pytest.mark.parametrize("shortest", COMMANDS)
def test_a_command_keeps_its_arguments_flags_and_defaults(shortest):
    words = shortest.split()
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context("smallfirst", words)  # raises where something new is required
    flags = {spelling: parameter for parameter in command.params for spelling in parameter.opts}
    for flag in COMMANDS[shortest].split():
        spellings, takes_value, default = flag.partition("=")
        [parameter] = {flags[spelling] for spelling in spellings.split("/")}
        assert parameter.is_flag != bool(takes_value), flag
        if default == "...":
            assert parameter.multiple, flag
        else:
            assert ("" if parameter.default is None else str(parameter.default)) == (
                default if takes_value else "False"
            )


def test_the_version_and_a_mistake(tmp_path):
    assert cli("--version").out.startswith("smallfirst ")
    assert cli("compare", tmp_path / "absent").status == 2
    with pytest.raises(sf.SmallfirstError):
        sf.Recording(tmp_path / "absent")


def test_json_keys(cascade, tmp_path):
    recording = cascade.parent / "sums"
    fitted = cli("fit", recording, "--rule", "chow-sum", "-o", tmp_path / "c", "--json").json
    assert not lacking_keys(fitted, FIT_KEYS)
    assert not lacking_keys(fitted["expected"], MEASURED)
    assert fitted["verdict"] == "cascade"
    assert not lacking_keys(cli("check", cascade, recording, "--json").json, MEASURED)
    compared = cli("compare", recording, "--rule", "chow-sum", "--json").json
    assert not lacking_keys(compared, COMPARE_KEYS + " rules.{random,oracle}")
    assert not lacking_keys(compared["models"]["small"], MODEL_KEYS)
    assert not lacking_keys(compared["rules"]["chow-sum"], RULE_KEYS)


def test_result_attributes(cascade):
    recording = sf.Recording(cascade.parent / "sums")
    assert (recording.path, recording.models) == (cascade.parent / "sums", ["small", "large"])
    assert (len(recording), recording.errors) == (400, 0)
    compared = sf.compare(recording, rules=["chow-sum"])
    assert not lacking_attributes(compared, COMPARE_KEYS + " to_dict")
    assert not lacking_attributes(compared.models["small"], MODEL_KEYS)
    assert not lacking_attributes(compared.rules["chow-sum"], RULE_KEYS)
    figures = "quality cost deferral_rate large_quality large_cost"
    assert not lacking_attributes(sf.check(cascade, recording), figures + " deferred to_dict")
    loaded = sf.Cascade.load(cascade)
    assert loaded.verdict == "cascade"
    assert not lacking_attributes(loaded.expected, figures)
    assert not lacking_attributes(loaded(EASY), "text model deferred score cost error")
    assert [(answer.model, answer.deferred) for answer in loaded.batch([EASY, HARD])] == [
        ("small", False),
        ("large", True),
    ]


def test_lines_of_run_and_export(cascade, tmp_path):
    summary = sf.run(cascade, [EASY, HARD, " "], tmp_path / "answers.jsonl")
    assert (summary.rows, summary.deferred, summary.errors, summary.cost > 0) == (3, 1, 1, True)
    answered, _, failed = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert not lacking_keys(answered, "id answer model deferred score cost")
    assert not lacking_keys(failed, "id error")
    sf.export(cascade.parent / "sums", tmp_path / "exchange.jsonl")
    line = json.loads((tmp_path / "exchange.jsonl").read_text().splitlines()[0])
    output = "text,logprobs,tokens,runner_up_logprobs,cost,input_tokens,output_tokens,seconds,finish_reason,quality"
    assert not lacking_keys(line, f"id prompt metric agreement_with outputs.small.{{{output}}}")


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["exact", "f1", "choice", "number", "json", "chrf", "wer"])
def test_metric_names(metric, tmp_path):
    line = {"prompt": "3 + 4", "references": ["7"], "outputs": {"small": {"text": "9"}, "large": {"text": "7"}}}
    (tmp_path / "lines.jsonl").write_text(json.dumps(line))
    sf.export(sf.import_(tmp_path / "lines.jsonl", tmp_path / "r", metric=metric), tmp_path / "scored.jsonl")
    outputs = json.loads((tmp_path / "scored.jsonl").read_text())["outputs"]
    assert (outputs["small"]["quality"], outputs["large"]["quality"]) == (0, 1)


def test_names_of_the_metrics_that_need_a_model(tmp_path):
    refusal = cli("import", STORED / "expected.json", "-o", tmp_path / "r", "--metric", "absent").err
    assert all(name in refusal for name in ("bertscore", "bleurt", "judge"))


@pytest.mark.slow
def test_the_gateway_keeps_its_routes_headers_status_and_meters(cascade):
    def ask(text, **fields):
        body = {"model": "any", "messages": [{"role": "user", "content": text}], **fields}
        return client.post("/v1/chat/completions", json=body)

    def header_names(response):
        return {name.removeprefix("x-smallfirst-") for name in response.headers if name.startswith("x-smallfirst-")}

    with serving(cascade) as gateway, httpx2.Client(base_url=gateway.url.removesuffix("/v1")) as client:
        assert header_names(ask(EASY)) >= names("model deferred score cost cost-unit")
        streamed = ask(HARD, stream=True, stream_options={"include_usage": True})
        assert header_names(streamed) >= names("model deferred score cost-so-far cost-unit")
        assert '"smallfirst_cost"' in streamed.text
        assert ask("1 + 1 small:500").json()["model"] == "large"
        assert client.post("/v1/completions", json={"model": "any", "prompt": EASY}).json()["choices"][0]["text"]
        upload = client.post("/v1/audio/transcriptions", data={"model": "any"})
        assert (upload.status_code, set(upload.json()["error"])) == (400, names("message type param code"))
        assert {model["id"] for model in client.get("/v1/models").json()["data"]} >= {"smallfirst", "small", "large"}
        assert client.get("/v1/models/small").json()["id"] == "small"
        assert client.get("/healthz").json()["status"] == "ok"
        assert not lacking_keys(client.get("/status").json(), STATUS_KEYS)
        assert set(re.findall(r"# TYPE smallfirst_(\S+)", client.get("/metrics").text)) >= names(METERS)


@pytest.mark.slow
def test_json_keys_of_a_proxy():
    proxy = sf.Proxy.load(STORED / "proxy")
    assert not lacking_keys(proxy.to_dict(), "models encoder targets.confidence.{spearman,pearson,validation}")
    report = proxy.report(STORED / "recording").to_dict()
    assert not lacking_keys(report, "targets.confidence.{spearman,pearson,rivals} ood filtering allocation seconds")
