"""A stand-in for the Hub on loopback, with the routes and headers that huggingface_hub reads."""

import hashlib
import json
import posixpath
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

REPOSITORY = "acme/tiny"
PAGE = 2  # entries of a tree in one response


class Hub(ThreadingHTTPServer):
    """`revisions` has the files of each. `refuse` may give a status and headers for a path."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.requests, self.stored_requests = {}, [], []
        self.refuse, self.honours_ranges, self.bytes_of_files = lambda path: None, True, 0
        self.lock = threading.Lock()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *words):
        pass

    def reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, (_, _, path, query, _) = self.server, urlsplit(self.path)
        hub.requests.append((time.monotonic(), path))
        if refusal := hub.refuse(path):
            return self.reply(*refusal)
        if found := re.fullmatch(r"/stored/([^/]+)/(.+)", path):
            hub.stored_requests.append(dict(self.headers))
            return self.file(hub.revisions[unquote(found[1])][unquote(found[2])])
        route = re.fullmatch(
            rf"(?:/api/models)?/{REPOSITORY}/(refs|tree|resolve)(?:/([^/]+))?(?:/(.+))?", path
        )
        if not route:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if route[1] == "refs":
            refs = [
                {"name": n, "ref": f"refs/heads/{n}", "targetCommit": "0"} for n in hub.revisions
            ]
            listed = {"branches": refs, "tags": [], "converts": []}
            return self.reply(200, body=json.dumps(listed).encode())
        if (files := hub.revisions.get(unquote(route[2]))) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if route[1] == "tree":
            return self.tree(files, path, int((re.findall(r"cursor=(\d+)", query) or [0])[0]))
        if route[3].endswith(".json"):
            return self.file(files[unquote(route[3])])
        elsewhere = f"http://localhost:{hub.server_port}"  # another host, as far as a client knows
        return self.reply(302, {"Location": f"{elsewhere}/stored/{route[2]}/{route[3]}?signed=1"})

    def tree(self, files, path, start):
        folders = sorted({posixpath.dirname(name) for name in files} - {""})
        entries = [{"type": "directory", "path": name, "oid": "0"} for name in folders]
        entries += [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        more = {"Link": f'<{self.server.url}{quote(path, "/%")}?cursor={start + PAGE}>; rel="next"'}
        page = json.dumps(entries[start : start + PAGE]).encode()
        self.reply(200, more if entries[start + PAGE :] else {}, page)

    def file(self, data):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        partial = asked and self.server.honours_ranges
        body = data[int(asked[1]) : int(asked[2]) + 1] if partial else data
        with self.server.lock:
            self.server.bytes_of_files += len(body)
        self.reply(206 if partial else 200, body=body)
