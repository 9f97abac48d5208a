"""Web servers on loopback: any handler, and as much of the Hub as a download needs."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34


@contextmanager
def serve(answer):
    """`answer(path)` returns (status, headers, body). Yields the server's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(urlsplit(self.path).path)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def hub(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return hub_of({str(path.relative_to(folder)): path.read_bytes() for path in paths})


def hub_of(files):
    """Serves `files` as test/open. test/gated refuses, test/bare is empty, and nothing else exists."""

    def answer(path):
        if "/unitary/" in path:  # a client then uses its cache
            return 400, {}, b""
        if "/test/gated" in path:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if "/test/bare" in path:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        if "/test/open" not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                for name, body in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if path.startswith("/api/"):
            model = {"id": "test/open", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(model).encode()
        if (body := files.get(re.sub(r".*/resolve/[^/]+/", "", path))) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        return 200, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}, body

    return answer
