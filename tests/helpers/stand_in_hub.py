"""The few Hub endpoints that `get_kernel` calls, served on loopback from one built variant."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


def responses_by_path(repo_id, version, variant):
    folder = f"build/{variant.name}"
    files = {
        f"{folder}/{path.relative_to(variant)}": path.read_bytes()
        for path in variant.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    api = f"/api/kernels/{repo_id}"
    branch = {"name": f"v{version}", "ref": f"refs/heads/v{version}", "targetCommit": COMMIT}
    documents = {
        f"{api}/refs": {"branches": [branch], "converts": [], "tags": []},
        f"{api}/revision/{COMMIT}": {"id": repo_id, "sha": COMMIT},
        f"{api}/tree/{COMMIT}/build": [{"type": "directory", "path": folder, "oid": COMMIT}],
        f"{api}/tree/{COMMIT}": [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ],
    }
    return {
        **{path: json.dumps(document).encode() for path, document in documents.items()},
        **{f"/kernels/{repo_id}/resolve/{COMMIT}/{name}": content for name, content in files.items()},
    }


@contextmanager
def stand_in_hub(repo_id, version, variant):
    """Yield the address of a Hub whose only kernel is `variant`, for HF_ENDPOINT."""
    responses = responses_by_path(repo_id, version, variant)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = responses.get(unquote(urlsplit(self.path).path))
            if body is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
