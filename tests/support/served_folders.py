"""MinIO and nginx for the scenarios of tests/integrations, which run in processes of their own."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from support.proxy import Proxy
from support.servers import SERVERS


def server_variables(request):
    """For a scenario's environment. Empty without `make servers`."""
    if not (SERVERS / "bin/minio").exists():
        return {}
    minio, web = map(request.getfixturevalue, ("minio", "web"))
    found = {"MINIO_PORT": minio.port, "WEB_PORT": web.proxy.server_port, "WEB_ROOT": web.root}
    return {f"TEST_{name}": str(value) for name, value in found.items()}


def has_servers():
    return "TEST_MINIO_PORT" in os.environ


def files_in(folder):
    return {it.relative_to(folder).as_posix(): it for it in Path(folder).rglob("*") if it.is_file()}


def stored_bytes(folder, pattern="*.safetensors"):
    return sum(it.stat().st_size for it in Path(folder).rglob(pattern))


def weights_sent(proxy):
    """The bytes of safetensors files that have crossed the wire since the last call."""
    requests, proxy.requests = proxy.requests, []
    return sum(it.answered for it in requests if it.path.split("?")[0].endswith(".safetensors"))


def assert_sent_once(proxy, folder, pattern="*.safetensors", most=1.03):
    """A header may have been fetched before, or may be that of a file that is not used."""
    assert 0.98 < (share := weights_sent(proxy) / stored_bytes(folder, pattern)) < most, share


@contextlib.contextmanager
def bucket(*folders):
    """A fresh prefix that holds each folder under its name."""
    from obstore.store import S3Store

    port, prefix = int(os.environ["TEST_MINIO_PORT"]), uuid.uuid4().hex
    options = {"aws_endpoint_url": f"http://127.0.0.1:{port}"}
    store = S3Store("bench", prefix=prefix, client_options={"allow_http": True}, **options)

    def upload(folder, name=None):
        for path, file in files_in(folder).items():
            store.put(f"{name or folder.name}/{path}", file)

    def download(name, folder):
        for it in store.list(name).collect():
            (file := folder / it["path"].removeprefix(f"{name}/")).parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_bytes(store.get(it["path"]).bytes())
        return folder

    for folder in folders:
        upload(folder)
    with Proxy(port) as proxy, mock.patch.dict(os.environ, AWS_ENDPOINT_URL=proxy.url):
        url = f"s3://bench/{prefix}"
        yield SimpleNamespace(url=url, proxy=proxy, store=store, upload=upload, download=download)


@contextlib.contextmanager
def web_folder(folder):
    name = uuid.uuid4().hex
    shutil.copytree(folder, Path(os.environ["TEST_WEB_ROOT"], name))
    with Proxy(int(os.environ["TEST_WEB_PORT"])) as proxy:
        yield SimpleNamespace(url=f"{proxy.url}/{name}", proxy=proxy)
