"""The command line, run in this process for speed."""

import json
import os
import signal
import sys
from types import SimpleNamespace
from unittest import mock

import pytest


@pytest.fixture
def cli(capsys, monkeypatch):
    from tensorlift._cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tensorlift", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as ended, mock.patch.dict(os.environ):  # bench sets some.
            main()
        signal.signal(signal.SIGTERM, handler)
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        document = json.loads(out) if out and "--json" in arguments else None
        return SimpleNamespace(out=out, err=err, json=document)

    return run
