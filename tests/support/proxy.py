"""An HTTP proxy that records what passes, and spoils it on request."""

import contextlib
import http.client
import http.server
import re
import socket
import struct
import threading
from types import SimpleNamespace
from typing import NamedTuple


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, answer):
        """`answer` takes the handler of each request."""
        members = {
            f"do_{verb}": lambda it: answer(it) for verb in ["GET", "HEAD", "PUT", "POST", "DELETE"]
        }
        members |= {"protocol_version": "HTTP/1.1", "log_message": lambda *_: None}
        members["disable_nagle_algorithm"] = True
        super().__init__(
            ("127.0.0.1", 0), type("Handler", (http.server.BaseHTTPRequestHandler,), members)
        )
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up on the faults."""


def reply(handler, status, headers=(), body=b""):
    handler.send_response_only(status)
    headers = {"content-length": len(body)} | {
        name.lower(): it for name, it in dict(headers).items()
    }
    for name, value in headers.items():
        if name not in ("connection", "transfer-encoding"):
            handler.send_header(name, value)
    handler.end_headers()
    handler.wfile.write(body)


def reply_with_range(handler, content, etag):
    first, last = map(int, handler.headers["range"].removeprefix("bytes=").split("-"))
    part = content[first : last + 1]
    span = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
    reply(handler, 206, {"etag": etag, "content-range": span}, part)


def deny_deleting(request):
    """A fault. S3 answers a bulk request with 200, and refuses each key in the body."""
    if "?delete" not in request.path:
        return request.method == "DELETE" and 403
    refusal = b"<Error>%s<Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    keys = re.findall(b"<Key>.*?</Key>", request.content)
    return b"<DeleteResult>%s</DeleteResult>" % b"".join(refusal % key for key in keys)


class Cut(NamedTuple):
    """A fault: the connection ends after this much of the body."""

    nbytes: int


class Proxy(Server):
    def __init__(self, port):
        super().__init__(self._pass_on)
        self._port = port
        self.requests = []
        self.hidden_headers = []  # Of answers.
        self.fault = lambda request: None

    @property
    def fetched(self):
        return sum(request.answered for request in self.requests)

    def spoil(self, fault, times=1, when=lambda request: True):
        left = iter(range(times))
        self.fault = lambda request: when(request) and next(left, None) is not None and fault

    def _pass_on(self, handler):
        content = handler.rfile.read(int(handler.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in handler.headers.items()}
        request = SimpleNamespace(
            method=handler.command, path=handler.path, headers=headers, content=content, answered=0
        )
        self.requests.append(request)
        fault = self.fault(request)
        del request.content  # The record would keep every upload.
        if isinstance(fault, int) and fault:
            return reply(handler, fault, body=f"<Error>{handler.path} {headers}</Error>".encode())
        if isinstance(fault, bytes):
            return reply(handler, 200, body=fault)
        if fault == "reset":
            handler.connection.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
            handler.close_connection = True
            return handler.connection.close()
        if fault == "no range":
            headers.pop("range", None)
        if fault == "no condition":
            headers.pop("if-match", None)

        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as upstream:
            upstream.request(handler.command, handler.path, content or None, headers)
            answer = upstream.getresponse()
            body, described = answer.read(), {n.lower(): it for n, it in answer.getheaders()}
        for name in self.hidden_headers:
            described.pop(name, None)
        if isinstance(fault, Cut):
            body, handler.close_connection = body[: fault.nbytes], True
        if fault in ("short", "stall", "short and complete"):
            body, handler.close_connection = body[: len(body) // 2], True
        if fault == "short and complete":
            del described["content-length"]
        request.answered = len(body)
        reply(handler, answer.status, described, body)
        if fault == "stall":
            self.closed.wait(60)
