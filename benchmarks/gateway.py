"""The gateway beside LiteLLM's proxy over one instant upstream, and under an upstream that fails.

The clients, the gateway and the upstream are three processes on this machine. Run it on an idle one.
"""

import json
import os
import re
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np

from benchmarks.common import arguments, environment, hardware, markdown, parser, timed
from tests.support.postgres import Postgres
from tests.support.serving import load, serving, sums_cascade, write_config

CLIENTS = 32
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM starts only with one, so every gateway checks it
# LiteLLM would otherwise download these lists.
BUNDLED = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


@contextmanager
def running(command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def upstream(chaos):
    with running(
        [sys.executable, "-m", "tests.support.providers", str(chaos)], stdout=subprocess.PIPE, text=True
    ) as process:
        yield process.stdout.readline().strip()


@contextmanager
def litellm(given, folder, url):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model = {"model_name": "large", "litellm_params": {"model": "openai/large", "api_base": url, "api_key": "none"}}
    (folder / "litellm.yaml").write_text(json.dumps({"model_list": [model]}))
    program = environment(given.out / "litellm", ["litellm[proxy]==1.108.22"]) / "litellm"
    command = [program, "--config", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    settings = {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "LITELLM_MASTER_KEY": KEY}
    settings |= {f"LITELLM_LOCAL_{name}": "True" for name in BUNDLED}
    with running(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as process:
        while True:
            assert process.poll() is None, "LiteLLM did not start."
            with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health/liveliness"):
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"


def speed(given, folder, url, api, database):
    """The upstream speaks the clients' protocol, so no gateway translates."""
    folder.mkdir()
    cascade = sums_cascade(folder, url, more='api = "responses"' * (api == "responses"))
    keyed = os.environ | {"SMALLFIRST_API_KEY": KEY}
    (folder / "keys.toml").write_text(f'[keys.app]\nkey = "{KEY}"')
    traced = os.environ | {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{url}/traces"}
    deployed = ["--home", folder / "home", "--database", database.url, "--keys", folder / "keys.toml"]
    with (
        litellm(given, folder, url) as peer,
        serving("-m", "large", "-c", folder / "models.toml", env=keyed) as plain,
        serving(cascade, env=keyed) as served,
        serving(f"sums={cascade}", *deployed, env=traced) as whole,
    ):
        sides = {"the upstream itself": url, "LiteLLM": peer, "`serve -m`": plain.url, "`serve CASCADE`": served.url}
        sides["with a home on PostgreSQL, audits, named keys and spans"] = whole.url
        rates, waits = ({name: [] for name in sides} for _ in range(2))
        for turn in range(given.repeats + 1):
            for name, address in sides.items():
                seconds, (kinds, _) = timed(load, address, 1500 if turn else 200, CLIENTS, key=KEY, api=api)
                assert set(kinds) == {"answer"}
                if turn:  # the first warms up
                    rates[name].append(kinds.total() / seconds)
                    waits[name] += load(address, 500, 1, key=KEY, api=api)[1]
    direct, rows = np.quantile(waits["the upstream itself"], [0.5, 0.99]), []
    for name in sides:
        ratios = np.array(rates[name]) / rates["LiteLLM"]
        added = [f"{1000 * one:.1f} ms" for one in np.quantile(waits[name], [0.5, 0.99]) - direct]
        ratio = f"{np.median(ratios):.1f}× ({ratios.min():.1f} to {ratios.max():.1f})"
        rows.append([name, f"{statistics.median(rates[name]):,.0f}", ratio, *added])
    print(markdown([api, "requests a second", "over LiteLLM", "added at p50", "at p99"], rows), end="\n\n", flush=True)


def faults(folder, cascade):
    with upstream(0.2) as url:
        config = write_config(folder / "failing.toml", url, "timeout = 2")
        with serving(cascade, "-c", config, "--audit", 0.02, "--record-to", folder / "audits") as served:
            samples, done = [], threading.Event()

            def sample():
                while not done.wait(0.5):
                    metrics = served.get("/metrics")
                    answered = sum(map(float, re.findall(r"^smallfirst_requests_total\S* (\S+)", metrics, re.M)))
                    samples.append(
                        (answered, float(re.search(r"^process_resident_memory_bytes (\S+)", metrics, re.M)[1]))
                    )

            watcher = threading.Thread(target=sample)
            watcher.start()
            kinds, _ = load(served.url, 10_000, 200, streams=0.5)
            done.set()
            watcher.join()
    memory = np.interp([2500, 5000, 7500, 10_000], *np.array(samples).T) / 2**20
    print(f"\n{kinds.total():,} requests from 200 clients got: {dict(kinds)}.")
    print(f"Resident memory after each 2,500: {', '.join(f'{one:.0f}' for one in memory)} MB.")


def main():
    options = parser(__doc__)
    options.add_argument("--repeats", type=int, default=3)
    given = arguments(options)
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as name, upstream(0) as url:
        for api in ("chat", "responses"):
            with Postgres() as database:
                speed(given, Path(name, api), url, api, database)
        faults(Path(name), Path(name, "chat", "cascade"))


if __name__ == "__main__":
    main()
