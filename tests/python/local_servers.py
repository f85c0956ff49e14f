"""A Hub on 127.0.0.1, and programs that cannot reach any other address."""

import hashlib
import http.server
import json
import re
import textwrap
import threading
from urllib.parse import parse_qs, urlsplit

COMMIT = "c0" * 20

# Should a library ignore its endpoint's variable, this stops it before it looks up a name.
LOOPBACK_ONLY = """
import sys as _sys
def _loopback_only(event, args):
    host = None
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    if host not in (None, "127.0.0.1", "localhost"):
        raise OSError(f"the test allows no connection to {host}")
_sys.addaudithook(_loopback_only)
"""


def confined(source):
    return LOOPBACK_ONLY + textwrap.dedent(source)


class _Handler(http.server.BaseHTTPRequestHandler):
    def respond(self):
        address = urlsplit(self.path)
        self.route, self.query = address.path, parse_qs(address.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.requests.append(self)
        status, headers, content = self.server.answer(self)
        if not isinstance(content, bytes):
            content = json.dumps(content).encode()
            headers = {"Content-Type": "application/json", **headers}
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent += len(content)
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    """Keeps every request. `answer` gives a status, headers, and bytes or something for JSON."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.bytes_sent = [], 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up early."""

    def answer(self, _request):
        return 200, {}, {}

    @property
    def changes(self):
        """The requests that were no GET or HEAD."""
        return [f"{r.command} {r.route}" for r in self.requests if r.command not in ("GET", "HEAD")]


class Hub(Server):
    """Serves a folder as the model me/model, in Hugging Face's protocol and in ModelScope's."""

    answers_ranges = True

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        folder.mkdir()

    def variables(self, home):
        return {
            "HOME": str(home),
            "HF_ENDPOINT": self.url,
            "HF_INFERENCE_ENDPOINT": self.url,
            "HF_HOME": str(home / "huggingface"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": "made-up",
            "MODELSCOPE_ENDPOINT": self.url,
            "MODELSCOPE_DOMAIN": self.url,
            "MODELSCOPE_CACHE": str(home / "modelscope"),
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
            "INTRA_CLOUD_ACCELERATION": "false",
            "OPENMIND_HUB_ENDPOINT": self.url,
        }

    def answer(self, request):
        route = request.route
        if name := re.fullmatch(r"/me/model/resolve/[^/]+/(.+)", route):
            return self._file(request, name[1])
        if route == "/api/v1/models/me/model/repo":
            return self._file(request, request.query["FilePath"][0])
        if route.startswith("/api/models/me/model/tree/"):
            return 200, {}, [self._entry(path) for path in self.folder.iterdir()]
        if "/paths-info/" in route:
            return 200, {}, [self._entry(self.folder / "config.json")]
        if re.fullmatch(r"/api/models/me/model(/revision/.*)?", route):
            names = [{"rfilename": path.name} for path in self.folder.iterdir()]
            return 200, {}, {"id": "me/model", "sha": COMMIT, "siblings": names}
        if "/v1/" in route:
            data = {
                "Files": [self._entry(path) for path in self.folder.iterdir()],
                "RevisionMap": {"Branches": [{"Revision": "master", "CreatedAt": 1}], "Tags": []},
                **dict.fromkeys(("AccessToken", "Username", "username", "Email"), "me"),
            }
            answer = {"Code": 200, "Success": True, "Data": data, "success": True, "data": data}
            return 200, {"Set-Cookie": "m_session_id=made-up; Path=/"}, answer
        return (404, {}, {}) if request.command in ("GET", "HEAD") else (200, {}, {})

    def _entry(self, path):
        size, digest = path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()
        modelscope = {"Name": path.name, "Path": path.name, "Type": "blob", "Size": size}
        modelscope |= {"Sha256": digest, "Revision": COMMIT}
        return {"type": "file", "path": path.name, "size": size, "oid": digest, **modelscope}

    def _file(self, request, name):
        headers = {"X-Repo-Commit": COMMIT}
        if not (self.folder / name).is_file():
            return 404, {**headers, "X-Error-Code": "EntryNotFound"}, b""
        content = (self.folder / name).read_bytes()
        headers["ETag"] = f'"{hashlib.sha256(content).hexdigest()}"'
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if not (span and self.answers_ranges):
            return 200, headers, content
        first, last = int(span[1]), min(int(span[2]), len(content) - 1)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
        return 206, headers, content[first : last + 1]
