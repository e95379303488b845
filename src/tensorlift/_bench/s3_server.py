"""A MinIO server on loopback, and a relay that stands for a network and counts its bytes."""

import contextlib
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

BUCKET = "bench"

_USER, _SECRET = "dummyuser", "dummysecret"
_START_SECONDS = 30
_BURST_SECONDS = 0.005  # What a link makes up for after the relay has overslept.


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def client_environment(port: int) -> dict[str, str]:
    """With all of this set, no client looks for credentials or a region anywhere else."""
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": _USER,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "RUNAI_STREAMER_S3_ENDPOINT": endpoint,
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    }


@contextlib.contextmanager
def minio(program: Path, folder: Path) -> Iterator[int]:
    """Gives the port of a server with one empty bucket."""
    (folder / BUCKET).mkdir(parents=True)
    port = free_port()
    settings = {"ROOT_USER": _USER, "ROOT_PASSWORD": _SECRET, "UPDATE": "off", "BROWSER": "off"}
    command = [
        program,
        "server",
        "--certs-dir",
        folder / ".certs",
        "--address",
        f"127.0.0.1:{port}",
    ]
    environment = {f"MINIO_{name}": value for name, value in settings.items()}
    environment |= {"HOME": str(folder.parent), "PATH": os.defpath}
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [*map(str, command), folder], env=environment, stdout=quiet, stderr=quiet
    ) as server:
        try:
            wait_for(port, server, "/minio/health/cluster")
            yield port
        finally:
            server.kill()


def wait_for(port: int, server: "subprocess.Popen[bytes]", path: str = "/") -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as peer:
            peer.sendall(f"GET {path} HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n".encode())
            if peer.recv(12)[9:10] in (b"2", b"4"):
                return
        time.sleep(0.1)
    raise ChildProcessError(f"the server {server.args!r} did not start")


class Relay:
    def __init__(self, port: int, latency_seconds: float, rate: float | None = None) -> None:
        """`rate` is in bytes a second, for all connections together."""
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()
        self._limits_requests = False
        self._target, self._latency = ("127.0.0.1", port), latency_seconds
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self._counts: list[list[int]] = []
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def answered_bytes(self) -> int:
        return sum(count for (count,) in self._counts)

    def limit_both_ways(self, rate: float) -> None:
        """From now on, requests share the link with the answers."""
        self._rate, self._limits_requests = rate, True

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for step in (self._ask, self._answer):
                    threading.Thread(target=step, args=(client, server), daemon=True).start()

    def _ask(self, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while request := client.recv(1 << 16):
                time.sleep(self._latency)
                if self._limits_requests:
                    self._wait_for_link(len(request))
                server.sendall(request)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def _wait_for_link(self, nbytes: int) -> None:
        if self._rate:
            with self._lock:
                now = time.monotonic()
                self._free_at = due = max(self._free_at, now - _BURST_SECONDS) + nbytes / self._rate
            time.sleep(max(0, due - now))

    def _answer(self, client: socket.socket, server: socket.socket) -> None:
        """Passes answers on by splice, which takes little CPU time from what is measured."""
        self._counts.append(count := [0])
        out, into = os.pipe()
        with contextlib.suppress(OSError), client, server:
            while held := os.splice(server.fileno(), into, 1 << 20):
                count[0] += held
                self._wait_for_link(held)
                while held:
                    held -= os.splice(out, client.fileno(), held)
        os.close(out)
        os.close(into)
