"""Real storage servers on loopback, with dummy keys. `make servers` installs them."""

import base64
import contextlib
import hashlib
import hmac
import http.client
import itertools
import os
import subprocess
import sys
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.proxy import Proxy

SERVERS = Path(sys.prefix, "servers")
_prefixes = itertools.count()


def program(path):
    if not (SERVERS / path).exists():
        pytest.skip("needs `make servers`")
    return SERVERS / path


@contextlib.contextmanager
def running(command, port):
    from tensorlift._bench.s3_server import wait_for

    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as server:
        try:
            wait_for(port, server)
            yield
        finally:
            server.kill()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    from tensorlift._bench import s3_server

    folder = tmp_path_factory.mktemp("minio") / "data"
    with s3_server.minio(program("bin/minio"), folder) as port:
        yield SimpleNamespace(port=port, folder=folder)


@pytest.fixture
def s3(minio, monkeypatch):
    """A fresh prefix, which every client reaches through `proxy`."""
    from obstore.store import S3Store

    prefix = f"test-{next(_prefixes)}"
    options = {"endpoint": f"http://127.0.0.1:{minio.port}", "client_options": {"allow_http": True}}
    with Proxy(minio.port) as proxy:
        store = S3Store("bench", prefix=prefix, aws_endpoint_url=options.pop("endpoint"), **options)
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)

        def upload(folder):
            for file in Path(folder).iterdir():
                store.put(file.name, file)

        yield SimpleNamespace(
            url=f"s3://bench/{prefix}",
            proxy=proxy,
            store=store,
            upload=upload,
            names=lambda: sorted(it["path"] for it in store.list().collect()),
            unfinished_uploads=lambda: list(minio.folder.glob(".minio.sys/multipart/*/*/xl.meta")),
        )


@pytest.fixture
def web(tmp_path):
    """nginx, which serves `root` and is reached through `proxy`."""
    from tensorlift._bench.s3_server import free_port

    (root := tmp_path / "www").mkdir()
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
    user = "user root root;" if os.geteuid() == 0 else ""  # Its default group may not exist.
    (tmp_path / "nginx.conf").write_text(
        f"{user} daemon off; master_process off; pid {tmp_path}/pid; events {{}} http {{"
        f"access_log off; {temporary} server {{ listen 127.0.0.1:{port}; root {root}; }} }}"
    )
    command = [program("bin/nginx"), "-c", tmp_path / "nginx.conf", "-e", os.devnull]
    with running(command, port), Proxy(port) as proxy:
        yield SimpleNamespace(root=root, proxy=proxy, url=proxy.url)


@pytest.fixture
def azure(monkeypatch):
    from tensorlift._bench.s3_server import free_port

    port, key = free_port(), os.environ["AZURE_STORAGE_ACCOUNT_KEY"]
    monkeypatch.setenv("AZURITE_ACCOUNTS", f"dummy:{key}")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"http://127.0.0.1:{port}/dummy")
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    command = [program("node_modules/.bin/azurite-blob"), "--blobPort", port, *flags]
    with running([*command, "--blobHost", "127.0.0.1"], port):
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        signed = "PUT" + "\n" * 12 + "".join(f"{name}:{it}\n" for name, it in headers.items())
        signed += "/dummy/dummy/models\nrestype:container"
        signature = hmac.digest(base64.b64decode(key), signed.encode(), hashlib.sha256)
        headers["Authorization"] = f"SharedKey dummy:{base64.b64encode(signature).decode()}"
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("PUT", "/dummy/models?restype=container", headers=headers)
        assert connection.getresponse().status == 201
        yield "az://models"
