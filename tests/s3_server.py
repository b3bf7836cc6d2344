"""An S3 server on loopback that can be slow, fail and count.

moto does the work, behind a front that injects the faults. The front answers HEAD and GET of an
object from a copy of its bytes, because moto reads a whole object again for every range.

    with S3Server(latency=0.02) as server:
        url = server.upload("clicks/", "clicks")
        rowdeal.open(url, storage_options=server.options)
"""

import contextlib
import logging
import re
import socket
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

KEY, SECRET = "AKIAROWDEALTESTKEY00", "rowdeal/test+secret/0123456789abcdefghij"
_DENIED = b"<Error><Code>InvalidAccessKeyId</Code><Message>Unknown key</Message></Error>"
_BUSY = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate</Message></Error>"
_KEPT_HEADERS = {"etag", "last-modified", "content-type"}


class S3Server:
    """Set `latency` (seconds a request), `fail_next` (503s) and `cut_next` (bodies cut half-way).

    `requests` lists each request's method and path; `bytes_sent` counts the bodies of objects.
    Requests that are signed with another key than `options` holds are refused.
    """

    def __init__(self, latency=0.0):
        from moto.server import DomainDispatcherApplication, create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.latency, self.fail_next, self.cut_next = latency, 0, 0
        self.requests, self.bytes_sent = [], 0
        self.bucket = f"bucket-{uuid.uuid4().hex[:8]}"  # moto's state is shared in a process
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._objects = {}
        self._lock = threading.Lock()
        self._moto_lock = threading.Lock()
        self._http = _Server(("127.0.0.1", 0), type("Handler", (_Handler,), {"s3": self}))
        self.endpoint = f"http://127.0.0.1:{self._http.server_port}"
        self.options = {"endpoint": self.endpoint, "key": KEY, "secret": SECRET}
        self._ask("PUT", f"/{self.bucket}")
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._http.shutdown()
        self._http.server_close()

    def reset(self):
        """Clear the counts and the faults."""
        self.fail_next, self.cut_next, self.requests, self.bytes_sent = 0, 0, [], 0

    def put(self, key, data):
        """Store an object, and give its URL."""
        self._ask("PUT", quote(f"/{self.bucket}/{key}"), body=data)
        return f"s3://{self.bucket}/{key}"

    def delete(self, key):
        self._ask("DELETE", quote(f"/{self.bucket}/{key}"))

    def upload(self, path, key):
        """Store a local file or folder, and give its URL."""
        path = Path(path)
        if path.is_file():
            return self.put(key, path.read_bytes())
        for file in path.rglob("*"):
            if file.is_file():
                self.put(f"{key}/{file.relative_to(path)}", file.read_bytes())
        return f"s3://{self.bucket}/{key}"

    def _ask(self, method, target, headers=(), body=b""):
        from werkzeug.test import Client

        signed = f"AWS4-HMAC-SHA256 Credential={KEY}/20200101/us-east-1/s3/aws4_request"
        headers = {name.title(): value for name, value in headers}
        headers.setdefault("Authorization", signed)
        with self._moto_lock:
            if method not in ("GET", "HEAD"):
                self._objects.pop(unquote(target.partition("?")[0]), None)
                if "?delete" in target:
                    self._objects.clear()
            reply = Client(self._moto).open(
                target, method=method, headers=headers, data=body, base_url=self.endpoint
            )
            kept = {k: v for k, v in reply.headers if k.lower() in _KEPT_HEADERS}
            if method == "GET" and reply.status_code == 200 and _is_object(target):
                self._objects[unquote(target)] = kept, reply.data
        return reply.status_code, kept, reply.data

    def _take(self, fault):
        with self._lock:
            left = getattr(self, fault)
            setattr(self, fault, max(left - 1, 0))
        return left > 0


def _is_object(target):
    return bool(re.fullmatch(r"/[^/?]+/[^?]+", target))


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        """Clients that hang up are no news."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    s3: S3Server

    def log_message(self, *args):
        """Quiet."""

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        del self.headers["Transfer-Encoding"]
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def _serve(self):
        s3, body = self.s3, self._body()
        s3.requests.append((self.command, self.path))
        time.sleep(s3.latency)
        if f"={KEY}/" not in self.headers.get("Authorization", f"={KEY}/"):
            return self._reply(403, {}, _DENIED)
        if s3._take("fail_next"):
            return self._reply(503, {}, _BUSY)
        target = re.sub(r"\?(x-id=GetObject|X-Amz-.*)$", "", self.path)
        if self.command not in ("GET", "HEAD") or not _is_object(target):
            return self._reply(*s3._ask(self.command, self.path, self.headers.items(), body))
        kept = s3._objects.get(unquote(target))
        status, headers, data = (200, *kept) if kept else s3._ask("GET", target)
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if status == 200 and wanted:
            first, last = wanted.groups()
            start = int(first) if first else max(len(data) - int(last), 0)
            end = min(int(last) + 1, len(data)) if first and last else len(data)
            if start >= end:
                return self._reply(416, {}, b"<Error><Code>InvalidRange</Code></Error>")
            headers = headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
            status, data = 206, memoryview(data)[start:end]
        served = status < 300 and self.command == "GET"
        with s3._lock:
            s3.bytes_sent += len(data) * served
        return self._reply(status, headers, data, cut=served and s3._take("cut_next"))

    def _reply(self, status, headers, data, cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if cut else data)
        if cut:
            self.close_connection = True
            with contextlib.suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve
