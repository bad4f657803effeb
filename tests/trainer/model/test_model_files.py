"""Fetching a model by name, with the real hub client."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

COMMIT = "c" * 40
FILES = ["config.json", "vocab.txt", "model.safetensors", "README.md", "onnx/config.json"]
FETCH = """
import os
from offbeat.trainer.model.model_files import SMALL_FILES, WEIGHT_FILES, fetch
for patterns in (SMALL_FILES, WEIGHT_FILES):
    print(*sorted(os.listdir(folder := fetch("team/model", patterns))))
print(folder)
"""


class HubStandIn(BaseHTTPRequestHandler):
    """One model, whose files hold their own names."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        if "/tree/" in path:
            tree = [{"type": "file", "path": f, "size": len(f), "oid": "0" * 40} for f in FILES]
            body = json.dumps(tree) if self.server.lists_commits or COMMIT not in path else None
        elif path.startswith("/api/models/team/model"):
            body = json.dumps({"id": "team/model", "sha": COMMIT})
        else:
            body = path.split("/", 5)[-1] if "/resolve/" in path else None
        content = (body or "").encode()
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET


@pytest.mark.parametrize("lists_commits", [True, False], ids=["hub", "mirror of one branch"])
def test_only_the_needed_files_are_fetched_and_then_found_offline(tmp_path, lists_commits):
    def fetch(offline):
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": offline,
            "NO_PROXY": "127.0.0.1",
        }
        output = subprocess.check_output([sys.executable, "-c", FETCH], env=environment, text=True)
        return output.splitlines()

    with ThreadingHTTPServer(("127.0.0.1", 0), HubStandIn) as server:
        server.lists_commits = lists_commits
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            small, whole, folder = fetch(offline="0")
        finally:
            server.shutdown()
    assert small == "config.json vocab.txt"
    assert whole == "config.json model.safetensors vocab.txt"
    assert Path(folder, "model.safetensors").read_text() == "model.safetensors"
    assert fetch(offline="1") == [whole, whole, folder]
