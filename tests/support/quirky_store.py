"""An object store in memory, on the loopback interface, which a test can give the habits of a real one.

It speaks as much of S3's protocol, and of Google's, as relight uses. It checks no signature.
"""

import hashlib
import http.server
import re
import threading
import urllib.parse
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    key: str  # The path after the bucket's name.
    query: dict
    headers: object
    body: bytes

    @property
    def signer(self):
        """The key id and the region that an S3 request is signed with."""
        found = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", self.headers.get("Authorization", ""))
        return found.groups() if found else (None, None)


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


def error(status, code, **headers):
    named = tuple((name.replace("_", "-"), value) for name, value in headers.items())
    return Reply(status, f"<Error><Code>{code}</Code></Error>".encode(), named)


class QuirkyStore(http.server.ThreadingHTTPServer):
    """`quirk` is called with each request, and its `Reply` is used in place of the usual one unless it is None."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.options = {"endpoint_url": self.endpoint, "key": "dummy-key", "secret": "dummy-secret"}
        self.objects, self.requests, self.quirk = {}, [], lambda request: None
        self._parts = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # A client that gives an upload up hangs up in mid-request.

    def answer(self, request):
        self.requests.append(request)
        if reply := self.quirk(request):
            return reply
        if "list-type" in request.query:
            return self._list(request.query.get("prefix", ""), "delimiter" in request.query)
        if "uploads" in request.query or "uploadId" in request.query:
            return self._upload(request)
        if request.method == "PUT":
            return self._put(request)
        if request.method == "DELETE":
            self.objects.pop(request.key, None)
            return Reply(204)
        return self._get(request)

    def _tag(self, key):
        return hashlib.md5(self.objects[key]).hexdigest() if key in self.objects else None

    def _version(self, key):
        return (("ETag", f'"{self._tag(key)}"'), ("x-goog-generation", self._tag(key)))

    def _put(self, request):
        tag = self._tag(request.key)
        wanted = request.headers.get("If-Match") or request.headers.get("x-goog-if-generation-match")
        if "If-None-Match" in request.headers:
            wanted = "0"
        if wanted and wanted.strip('"') != (tag or "0"):
            return error(412, "PreconditionFailed")
        self.objects[request.key] = request.body
        return Reply(200, headers=self._version(request.key))

    def _get(self, request):
        if request.key not in self.objects:
            return error(404, "NoSuchKey")
        data = self.objects[request.key]
        headers = (*self._version(request.key), ("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT"))
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if not span:
            return Reply(200, data, headers)
        first, last = int(span[1]), min(int(span[2]), len(data) - 1)
        return Reply(206, data[first : last + 1], (*headers, ("Content-Range", f"bytes {first}-{last}/{len(data)}")))

    def _upload(self, request):
        if "uploads" in request.query:
            upload = str(len(self._parts))
            self._parts[upload] = {}
            return Reply(200, f"<Result><UploadId>{upload}</UploadId></Result>".encode())
        parts = self._parts[request.query["uploadId"]]
        if request.method == "PUT":
            parts[int(request.query["partNumber"])] = request.body
            return Reply(200, headers=(("ETag", '"part"'),))
        if request.method == "POST":
            self.objects[request.key] = b"".join(parts[number] for number in sorted(parts))
        return Reply(200, b"<Result><ETag>whole</ETag></Result>")

    def _list(self, prefix, stops_at_folders):
        rows = set()
        for key, data in list(self.objects.items()):
            if not key.startswith(prefix):
                continue
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and stops_at_folders:
                rows.add(f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>")
            else:
                facts = f"<Size>{len(data)}</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
                rows.add(f"<Contents><Key>{key}</Key>{facts}</Contents>")
        return Reply(200, f"<ListBucketResult>{''.join(sorted(rows))}</ListBucketResult>".encode())


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urllib.parse.urlsplit(self.path)
        key = urllib.parse.unquote(url.path).lstrip("/").partition("/")[2]
        query = dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.answer(Request(self.command, key, query, self.headers, body))
        self.send_response_only(reply.status)
        for name, value in (("Content-Length", len(reply.body)), *reply.headers):
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve
