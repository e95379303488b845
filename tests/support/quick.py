"""The plugin of `make quick`: it skips each test that imports a large library, installed or not."""

import contextlib
import sys

import pytest

LARGE = """accelerate diffusers huggingface_hub jax matplotlib mlx obstore paddle peft tensorflow
    transformers"""
sys.modules.update(dict.fromkeys(LARGE.split()))  # Importing them now fails.


@contextlib.contextmanager
def _skipping():
    try:
        yield
    except (ModuleNotFoundError, pytest.Collector.CollectError) as error:
        name = getattr(error.__cause__ or error, "name", None) or ""
        if name.partition(".")[0] not in LARGE.split():
            raise
        pytest.skip(f"imports {name}", allow_module_level=True)


class _Module(pytest.Module):
    def collect(self):
        with _skipping():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with _skipping():
        return (yield)


pytest_runtest_call = pytest_runtest_setup
