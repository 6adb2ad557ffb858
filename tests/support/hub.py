"""A stand-in for the Hub on this machine's loopback address. It takes commits, and keeps their files."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.tokens.add(self.headers["Authorization"])
        if self.path == "/api/repos/create":
            request = json.loads(body)
            hub.created.append(request)
            return self.answer({"url": f"{hub.address}/{request['organization']}/{request['name']}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.answer({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if "/commit/" in self.path:
            entries = [json.loads(line) for line in body.splitlines()]
            files = {e["value"]["path"]: base64.b64decode(e["value"]["content"]) for e in entries if e["key"] == "file"}
            repository, revision = unquote(self.path).removeprefix("/api/models/").split("/commit/")
            message = entries[0]["value"]["summary"]
            hub.commits.append({"repository": repository, "message": message, "revision": revision, "files": files})
            return self.answer({"commitUrl": f"{hub.address}/{repository}/commit/{'0' * 40}", "commitOid": "0" * 40})
        return self.answer({}, 200 if self.path == "/api/validate-yaml" else 404)

    def do_GET(self):
        self.answer({}, 404)

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.address, hub.created, hub.commits, hub.tokens = f"http://127.0.0.1:{hub.server_port}", [], [], set()
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
