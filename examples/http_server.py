"""Serves an `Adapter` over HTTP on this machine, and saves it when it is stopped.

python examples/http_server.py MODEL STATE PORT
curl --data-binary @scan.jpg 'http://127.0.0.1:8000/?id=patient-7'
"""

import contextlib
import json
import signal
import sys
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from dptta_jax import Adapter, UserError

MOST_BYTES = 50_000_000


def server_for(adapter: Adapter, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            if not (length.isdecimal() and int(length) <= MOST_BYTES):
                return self.reply(413, {"error": f"Send one image of up to {MOST_BYTES:,} bytes, with its length."})
            image = self.rfile.read(int(length))
            ids = urllib.parse.parse_qs(urllib.parse.urlsplit(self.path).query).get("id")
            try:
                # A request may be a retry, so it is learnt from only if it says whose image it is.
                [logits] = adapter(image, ids=ids) if ids else adapter.predict(image)
            except UserError as error:
                return self.reply(400, {"error": str(error)})
            self.reply(200, {"prediction": (adapter.label_names or [])[logits.argmax()], "logits": logits.tolist()})

        def reply(self, status: int, content: dict[str, object]) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    server.daemon_threads = False  # so that closing it waits for the requests in hand
    return server


if __name__ == "__main__":
    model, state, port = sys.argv[1:]
    is_saved = Path(state, "adapter.safetensors").exists()
    adapter = Adapter.restore(state, model=model) if is_saved else Adapter(model, "auto", epsilon=3)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with server_for(adapter, int(port)) as server, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()
    adapter.save(state)
