"""The commands under `smallfirst proxy`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli.printing import show, show_job

app = typer.Typer(help="Predict a model's uncertainty or quality from the input alone.", no_args_is_help=True)

ProxyPath = Annotated[Path, Argument(metavar="PROXY", help="A folder from proxy fit.")]
Lines = Annotated[Path, Option("-o", "--out", metavar="OUT.jsonl", help="The file to write.")]


@app.command()
def fit(
    recording: o.RecordingPath,
    models: Annotated[list[str], Option("-m", "--model", help="The model to imitate, and a larger one for gain.")],
    targets: Annotated[
        list[str], Option("--target", help="confidence, entropy, mutual-information, quality, wer, errors or gain.")
    ],
    out: Annotated[Path, Option("-o", "--out", metavar="PROXY", help="The proxy's folder.")],
    encoder: Annotated[str | None, Option(help="By default the model's own, or else a small one.")] = None,
    layers: Annotated[int | None, Option(help="Run only the encoder's first layers, which is faster.")] = None,
    tune: Annotated[
        bool, Option("--tune", help="Train the encoder's last layer too, and keep it if it helps.")
    ] = False,
    tune_layers: Annotated[int | None, Option(help="Tune this many of the last layers.")] = None,
    pooling: Annotated[str, Option(help="mean or attention.")] = "mean",
    loss: Annotated[str | None, Option(help="spearman, pearson, rmse or mae. By default the paper's.")] = None,
    activation: Annotated[str, Option(help="softmax or relu.")] = "softmax",
    precision: Annotated[str, Option(help="The encoder's: float32 or bfloat16.")] = "float32",
    as_json: o.Json = False,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = 0,
    group: o.Group = None,
) -> None:
    """Train a head for each target on an encoder that is frozen or tuned."""
    arguments = o.as_arguments(locals(), "out")
    from smallfirst.core.files import require_own_folder

    require_own_folder(out, "proxy.json", "proxy")
    proxy = sf.Proxy.fit(**arguments)
    proxy.save(out)
    show(proxy, as_json)


@app.command()
def score(
    proxy: ProxyPath,
    data: o.Data,
    out: o.Lines,
    ray: o.Ray = False,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    encoding: o.Encoding = None,
) -> None:
    """Write each input's predictions."""
    show_job(sf.Proxy.load(proxy, device=device, batch_size=batch_size).score(data, out, ray=ray, encoding=encoding))


@app.command("filter")
def filter_(
    proxy: ProxyPath,
    data: o.Data,
    out: Lines,
    keep_best: Annotated[float, Option(help="The share to keep, such as 0.8.")],
    by: Annotated[str, Option(help="What that is a share of: count, or duration for audio.")] = "count",
    target: Annotated[str | None, Option(help="What to rank by. By default the proxy's first target.")] = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    encoding: o.Encoding = None,
) -> None:
    """Write the rows on which the model should do best."""
    loaded = sf.Proxy.load(proxy, device=device, batch_size=batch_size)
    show_job(loaded.filter(data, out, keep_best=keep_best, by=by, target=target, encoding=encoding))


@app.command()
def report(
    proxy: ProxyPath,
    recording: o.RecordingPath,
    ood: Annotated[
        list[str] | None, Option(metavar="DATA", help="Foreign inputs to detect. Repeat it for more.")
    ] = None,
    report: o.Report = None,
    limit: Annotated[int, Option(help="The size of the sample taken from each --ood.")] = 500,
    as_json: o.Json = False,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = 0,
    group: o.Group = None,
    encoding: o.Encoding = None,
) -> None:
    """Judge a proxy at imitating, detecting, filtering and choosing a model."""
    loaded = sf.Proxy.load(proxy, device=device, batch_size=batch_size)
    show(
        loaded.report(recording, ood=ood or (), report=report, limit=limit, seed=seed, group=group, encoding=encoding),
        as_json,
    )
