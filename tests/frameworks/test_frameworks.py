"""JAX, TensorFlow, MLX and Paddle, each in a process of its own: their libraries clash."""

import importlib.util

import pytest
import torch
from support.files import DTYPE_NAMES, random_tensor, write_file

pytestmark = pytest.mark.slow

ALL = [name for name in DTYPE_NAMES.split() if "float4" not in name]
HELD = {
    "flax": ALL,
    "tensorflow": [name for name in ALL if "e8m0" not in name],
    "mlx": [name for name in ALL if "float8" not in name],
    "paddle": [n for n in ALL if not n.endswith(("uz", "nu", "uint16", "uint32", "uint64"))],
}
JAX = {"JAX_ENABLE_X64": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@pytest.mark.parametrize("framework", HELD)
def test_module_against_the_real_framework(tmp_path, run_python, framework):
    if not importlib.util.find_spec("jax" if framework == "flax" else framework):
        pytest.skip(f"needs {framework}")
    tensors = {
        f"{name} {shape}": random_tensor(shape, getattr(torch, name))
        for name in HELD[framework]
        for shape in [(), (0, 2), (5, 6)]
    }
    tensors["counting"] = torch.arange(30.0).view(5, 6)
    write_file(tmp_path / "all", tensors)
    write_file(tmp_path / "plain", {"counting": tensors["counting"]})
    write_file(tmp_path / "f4", {"packed": random_tensor((2,), torch.float4_e2m1fn_x2)})
    script = """
        import importlib, os, pathlib
        from inspect import signature
        import numpy as np, pytest, tensorlift
        from released.promises import assert_names_and_signatures_are_kept
        framework = sys.argv[1]
        os.chdir(sys.argv[2])
        ours = importlib.import_module(f"tensorlift.{framework}")
        theirs = importlib.import_module(f"safetensors.{framework}")
        assert_names_and_signatures_are_kept(ours.__name__)

        def parameters(function):
            return [(p.name, p.kind, p.default) for p in signature(function).parameters.values()]

        for name in ("save", "save_file", "load", "load_file"):
            assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name))

        content = pathlib.Path("all").read_bytes()
        reference = theirs.load_file("plain")["counting"]
        for loaded in (ours.load(content), ours.load_file("all", backend="pread")):
            assert {type(tensor) for tensor in loaded.values()} == {type(reference)}
            assert loaded["counting"].dtype == reference.dtype
            assert np.array_equal(loaded["counting"], reference)
            before = dict(loaded)
            assert ours.save(loaded) == content
            assert all(loaded[name] is before[name] for name in before)
        ours.save_file(loaded, "copy")
        assert pathlib.Path("copy").read_bytes() == content

        part = tensorlift.safe_open("all", framework).get_slice("counting")[1:4, ::2]
        assert type(part) is type(reference)
        assert np.array_equal(part, np.asarray(reference)[1:4, ::2])
        flagged = tensorlift.safe_open("all", framework).get_slice("counting")[True]
        assert np.array_equal(flagged, np.asarray(reference)[True])
        assert ours.save({"w": reference[1:3]}) == theirs.save({"w": reference[1:3]})
        with pytest.raises(tensorlift.MismatchError, match="f4: .*'packed'"):
            ours.load_file("f4")
        assert "torch" not in sys.modules
    """
    run_python(script, framework, tmp_path, environment=JAX)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax_on_a_device(model_file, tmp_path, run_python, platform):
    script = """
        import warnings
        import jax, ml_dtypes, numpy as np, pytest, safetensors.numpy, tensorlift, tensorlift.flax
        path, platform, folder = sys.argv[1:]
        device = jax.devices(platform)[0]
        expected = safetensors.numpy.load_file(path)

        def check(loaded, expected):
            assert loaded.keys() == expected.keys()
            for name, array in loaded.items():
                assert array.devices() == {device}
                assert (array.dtype, array.shape) == (expected[name].dtype, expected[name].shape)
                assert np.asarray(array).tobytes() == expected[name].tobytes(), name

        routes = {True: "gpu", False: "framework"} if platform == "gpu" else {True: "host"}
        for pump, route in routes.items():
            with tensorlift.open(path, io=tensorlift.IO(pump=pump)) as checkpoint:
                first = checkpoint.load(framework="jax", device=device)
                second = checkpoint.load(framework="jax", device=platform)
            assert checkpoint.report.route == route
            assert first["head"].committed
            assert first["head"].unsafe_buffer_pointer() != second["head"].unsafe_buffer_pointer()
            # The arrays are JAX's own, and so can be donated.
            jax.jit(lambda x: x + 1, donate_argnums=0)(second["head"]).block_until_ready()
            tensorlift.save(first, f"{folder}/copy.safetensors", io=tensorlift.IO(pump=pump))
            assert tensorlift.flax.save(first) == safetensors.numpy.save(expected)
            check(first, safetensors.numpy.load_file(f"{folder}/copy.safetensors"))
            check(first, expected)

        tensorlift.save(first, f"{folder}/cast.safetensors", dtype="float16")
        cast = tensorlift.load(path, framework="numpy", dtype="float16")
        assert open(f"{folder}/cast.safetensors", "rb").read() == safetensors.numpy.save(cast)

        with jax.default_device(device):
            check(loaded := tensorlift.flax.load_file(path), expected)
            assert not loaded["head"].committed
            traced = {}
            jax.jit(lambda: traced.update(tensorlift.flax.load_file(path)))()
            check(traced, expected)
        part = tensorlift.safe_open(path, "jax", device).get_slice("head")[1:, 3:]
        check({"head": part}, {"head": expected["head"][1:, 3:]})

        wide = {"wide": np.full(1 << 18, 2**31 - 1), "half": np.ones(1 << 20, np.float16)}
        safetensors.numpy.save_file(wide, f"{folder}/wide")
        check(tensorlift.load(f"{folder}/wide", framework="jax", device=device), wide)
        jax.config.update("jax_enable_x64", False)
        for load in (
            lambda: tensorlift.load(f"{folder}/wide", framework="jax", device=device)["wide"],
            lambda: tensorlift.flax.load_file(f"{folder}/wide")["wide"],
            lambda: tensorlift.safe_open(f"{folder}/wide", "jax").get_slice("wide")[:2],
        ):
            with pytest.warns(UserWarning, match="wide: .*of 'wide' are cut to 32 bits"):
                assert load().dtype == np.int32
        for value in (2**40 + 1, np.uint64(2**32), -1e39):
            safetensors.numpy.save_file({"w": np.full(3, value)}, f"{folder}/large")
            with pytest.raises(tensorlift.MismatchError, match="'w'.*not fit.*jax_enable_x64"):
                tensorlift.load(f"{folder}/large", framework="jax", device=device)
        with pytest.raises(tensorlift.TransferError, match="cannot use device"):
            tensorlift.load(path, framework="jax", device=f"{platform}:99")
    """
    run_python(script, model_file, platform, tmp_path, environment=JAX)
