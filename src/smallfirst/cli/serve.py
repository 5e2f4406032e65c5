"""`smallfirst serve`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import smallfirst as sf
from smallfirst.cli import options as o


def serve(
    cascade: Annotated[Path | None, Argument(metavar="[CASCADE]", help="A folder from fit.")] = None,
    models: Annotated[
        list[str] | None, Option("-m", "--model", help="In place of a cascade. The last answers.")
    ] = None,
    host: Annotated[str, Option(help="Any but loopback needs a key in SMALLFIRST_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    audit: Annotated[
        float | None, Option(help="Run every model on this share. With --record-to: 1 under -m, else 0.02.")
    ] = None,
    record_to: Annotated[Path | None, Option(metavar="RECORDING", help="Write the audited requests here.")] = None,
    metric: o.Metric = None,
    timeout: Annotated[float, Option(help="Seconds after which a model that is not the last defers.")] = 30,
    max_requests: Annotated[int, Option(help="Answer 429 while this many are running or waiting.")] = 512,
    max_new_tokens: Annotated[int | None, Option(help="Under -m, the longest output. Locally 224 by default.")] = None,
    config: o.Config = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    rules: o.OwnRules = None,
    allow: o.Allowed = None,
) -> None:
    """Answer OpenAI's API with a cascade, or collect traffic to fit one."""
    sf.serve(
        cascade,
        models=models,
        host=host,
        port=port,
        audit=audit,
        record_to=record_to,
        metric=metric,
        timeout=timeout,
        max_requests=max_requests,
        max_new_tokens=max_new_tokens,
        config=config,
        device=device,
        batch_size=batch_size,
        rules=rules or (),
        allow=allow or (),
    )
