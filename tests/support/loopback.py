"""A web server on loopback."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextmanager
def listen(handle):
    """`handle(request)` returns (status, headers, body), or None to hang up. Yields the server's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.route = unquote(urlsplit(self.path).path)
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not (answer := handle(self)):
                return
            status, headers, body = answer
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:  # or its thread would spin on the closed socket, and slow down every later test
            server.shutdown()


def serve(answer):
    """`answer` takes only the path."""
    return listen(lambda request: answer(request.route))
