import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

pytestmark = pytest.mark.slow

SERVED, NAMED, BLOB = "a" * 40, "b" * 40, "c" * 40
FILES = ("config.json", "tokenizer.json", "model.onnx", "model.onnx_data")
PROGRAM = """
from smallfirst.encoders.encoder_files import fetch_encoder
from smallfirst.models.checkpoints import fetch
encoder = fetch_encoder("org/model")
assert (encoder.folder / "model.onnx_data").is_file()
print(encoder.revision, fetch("org/model").revision)
"""


class Mirror(BaseHTTPRequestHandler):
    """Its model page names a commit that it has no files of."""

    def do_GET(self):
        pages = {
            "/api/models/org/model/revision/main": {"id": "org/model", "sha": NAMED},
            f"/api/models/org/model/tree/{SERVED}": [
                {"type": "file", "path": name, "size": 2, "oid": BLOB} for name in FILES
            ],
            **{f"/org/model/resolve/{revision}/{name}": {} for revision in ("main", SERVED) for name in FILES},
        }
        path = self.path.partition("?")[0]
        body = json.dumps(pages.get(path)).encode()
        self.send_response(200 if path in pages else 404)
        for header in {"X-Repo-Commit": SERVED, "ETag": BLOB, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def test_a_model_is_pinned_to_the_commit_that_its_files_come_from_and_then_needs_no_network(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
        }
        online = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
        mirror.shutdown()
    offline = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert online.split() == offline.split() == [SERVED, SERVED]
