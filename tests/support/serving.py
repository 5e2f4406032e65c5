"""Starting a gateway, and loading it."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import openai

import smallfirst as sf
from tests.support.helpers import chat
from tests.support.upstream import answer, doubt

EASY = next(text for number in range(99) if doubt(text := f"{number} + 1") < 0.3)
HARD = next(text for number in range(99) if doubt(text := f"{number} + 1") > 0.9)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
JSON = {"response_format": {"type": "json_object"}}
EARLIER_TURNS = [{"role": "system", "content": "Add."}, *chat("Hi"), {"role": "assistant", "content": "Hi"}]
OTHER_SHAPES = [
    {"messages": [*turns, *chat(f"{n} + 7")], **more}
    for n in range(12)
    for turns, more in (((), {"tools": TOOLS}), ((), JSON), (EARLIER_TURNS, {"tools": TOOLS}))
]


@dataclass
class Served:
    process: subprocess.Popen
    log_file: Path
    url: str = ""

    @property
    def log(self):
        return self.log_file.read_text()

    def client(self, key="unused"):
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0)

    def get(self, path):
        return self.client().get(self.url.removesuffix("/v1") + path, cast_to=object)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


@contextmanager
def serving(*arguments, program=("-m", "smallfirst"), **options):
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, *program, "serve", "--port", "0", *map(str, arguments)]
        served = Served(subprocess.Popen(command, stdout=log, stderr=log, **options), Path(log.name))
        try:
            while not (found := re.search(r"Serving .* at (http\S+)\n", served.log)):
                assert served.process.poll() is None, served.log
                time.sleep(0.05)
            served.url = found[1]
            yield served
        finally:
            served.process.kill()
            served.process.wait()


def write_config(path, url, more="", **names):
    """`small` costs a tenth of `large`. A keyword gives either another name on the server."""
    path.write_text(
        "".join(
            f'[models.{name}]\nmodel = "openai:{names.get(name, name)}"\nbase_url = "{url}"\n{more}\n'
            f"prices = {{ per_million_input_tokens = {price}, per_million_output_tokens = {2 * price} }}\n"
            for name, price in (("small", 100), ("large", 1000))
        )
    )
    return path


def sums_cascade(folder, url, more="", rows=(), **options):
    config = write_config(folder / "models.toml", url, more)
    recording = sf.record(
        [*({"prompt": f"{n} + 7"} for n in range(400)), *rows],
        ["small", "large"],
        folder / "sums",
        config=config,
        batch_size=64,
    )
    sf.fit(recording, **options).save(folder / "cascade")
    return folder / "cascade"


def three_cascades(folder, url):
    """As TASK=CASCADE, named after the protocol of the last model's server."""
    arguments = []
    for task in ("chat", "responses", "messages"):
        config = write_config(folder / f"{task}.toml", url, 'api = "responses"' * (task == "responses"))
        config.write_text(config.read_text().replace("openai:large", "anthropic:large", task == "messages"))
        system = [{"role": "system", "content": "Add."}]
        sums = [{"messages": [*system * (n >= 60), *chat(f"{n} + 7")]} for n in range(72)]
        recording = sf.record(sums, ["small", "large"], folder / task, config=config, batch_size=16)
        sf.fit(recording, defer=0.4, rule="chow-sum").save(folder / f"{task}.cascade")
        arguments.append(f"{task}={folder / task}.cascade")
    return arguments


async def _outcome(session, url, number, stream):
    """What kind of well-formed reply a request got. Any other reply is an assertion error."""
    prompt = f"{number} + 9"
    body = {"model": "large", "messages": [{"role": "user", "content": prompt}], "stream": stream}
    async with session.post(f"{url}/chat/completions", json=body) as response:
        content = await response.text()
    if response.status != 200:
        assert set(json.loads(content)["error"]) == {"message", "type", "param", "code"}
        return str(response.status)
    expected = answer(response.headers.get("x-smallfirst-model", "large"), prompt)
    if not stream:
        assert json.loads(content)["choices"][0]["message"]["content"] == expected
        return "answer"
    *events, last = (line.removeprefix("data: ") for line in content.split("\n\n") if line)
    choices = [json.loads(event)["choices"][0] for event in events]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    if last != "[DONE]":
        assert json.loads(last)["error"]["message"]
        assert expected.startswith(text)
        return "error in the stream"
    assert (text, [choice["finish_reason"] for choice in choices].count("stop")) == (expected, 1)
    return "answer"


async def _response(session, url, number, stream):
    prompt = f"{number} + 9"
    async with session.post(f"{url}/responses", json={"model": "large", "input": prompt}) as response:
        [part] = (await response.json())["output"][0]["content"]
    assert part["text"] == answer(response.headers.get("x-smallfirst-model", "large"), prompt)
    return "answer"


def load(url, requests, clients, streams=0.0, key="unused", api="chat"):
    """How many replies were of each kind, and each one's seconds."""
    kinds, seconds, numbers = Counter(), [], iter(range(requests))

    async def client(session):
        for number in numbers:
            began = time.perf_counter()
            kind = await (_outcome if api == "chat" else _response)(session, url, number, number % 100 < 100 * streams)
            kinds[kind] += 1
            seconds.append(time.perf_counter() - began)

    async def everyone():
        headers = {"Authorization": f"Bearer {key}"}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    asyncio.run(everyone())
    return kinds, seconds
