"""A real nginx on loopback, with the configuration that is shipped."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.helpers import eventually

SHIPPED = Path(__file__).parents[2] / "deploy" / "nginx.conf"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def is_open(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextmanager
def nginx(one, two):
    """Gives its base URL. `one` and `two` are the replicas' ports."""
    if not (program := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("nginx is not installed. .ci/run installs it")
    port = free_port()
    site = SHIPPED.read_text().replace("listen 8000", f"listen 127.0.0.1:{port}")
    site = site.replace("one:8000", f"127.0.0.1:{one}").replace("two:8000", f"127.0.0.1:{two}")
    with tempfile.TemporaryDirectory() as folder:
        places = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        whole = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {places} {site} }}"
        Path(folder, "nginx.conf").write_text(whole)
        with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "errors"]) as process:
            try:
                eventually(lambda: process.poll() is not None or is_open(port))
                assert process.poll() is None
                yield f"http://127.0.0.1:{port}/v1"
            finally:
                process.kill()
