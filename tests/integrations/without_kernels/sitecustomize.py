"""Lets vLLM build and load its models where only its Python files are installed.

Put this folder on PYTHONPATH. Packages that only serving needs become mocks where they are absent.
"""

import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

FOR_SERVING = """openai openai_harmony zmq xgrammar llguidance fastapi starlette uvicorn cbor2
    pybase64 blake3 gguf compressed_tensors mistral_common partial_json_parser lark diskcache cv2
    cpuinfo torchvision setproctitle jsonschema anthropic mcp model_hosting_container_standards
    uvloop aiohttp prometheus_client cloudpickle einops sentencepiece tiktoken ijson""".split()  # noqa: SIM905


class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return anything(name)

    def __getitem__(cls, _):
        return cls


def anything(name):
    """A class, so that it can be a base or an annotation."""

    def schema(cls, *_):
        return {"type": "any"}

    members = {"__init__": lambda *_, **__: None}
    return Anything(name, (), members | {"__get_pydantic_core_schema__": classmethod(schema)})


class Absent(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return anything(name)


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        asker = sys._getframe(1)
        while asker.f_globals["__name__"].startswith(("importlib", "_frozen")):
            asker = asker.f_back
        if name.partition(".")[0] in FOR_SERVING and asker.f_globals["__name__"][:4] == "vllm":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


class Platform(importlib.abc.MetaPathFinder):
    """Chooses the platform as soon as vLLM's package of them is imported."""

    def find_spec(self, name, path, target=None):
        if name != "vllm.platforms":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def exec_module(module):
            run(module)
            module.resolve_current_platform_cls_qualname = lambda: f"{__name__}.ForLoadingOnly"

        spec.loader.exec_module = exec_module
        return spec


def __getattr__(name):
    if name != "ForLoadingOnly":
        raise AttributeError(name)
    import torch
    from vllm.platforms.cpu import CpuPlatform

    if not hasattr(torch.ops._C, "silu_and_mul"):
        torch.ops._C.silu_and_mul = mock.Mock()

    class ForLoadingOnly(CpuPlatform):
        @classmethod
        def check_and_update_config(cls, config):
            pass

        @classmethod
        def import_kernels(cls):
            pass

        def is_cuda(self):
            """Only to the loaders, since the layers would then look for their kernels."""
            return "model_loader" in sys._getframe(1).f_code.co_filename

        def current_device(self):
            return 0

    return ForLoadingOnly


sys.meta_path[:0] = [Platform()]
sys.meta_path.append(StandIns())
