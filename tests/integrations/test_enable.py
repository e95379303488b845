"""`enable`, `disable` and `tensorlift run`."""

import pickle
import subprocess
import sys

import pytest
import safetensors
import safetensors.torch
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.files import assert_same
from support.libraries import Meter

import tensorlift


def test_plain_calls_with_a_gpu_take_the_ring(model_file, tensors, cuda, tmp_path):
    total = sum(tensor.nbytes for tensor in tensors.values())
    with tensorlift.enable() as enabled, Meter() as meter:
        assert "safetensors" in enabled.hosts
        assert "safetensors" in str(enabled)
        loaded = load_file(model_file, device=cuda)
        assert meter.bytes == total
        save_file(loaded, tmp_path / "copy")
        assert meter.bytes == 2 * total
        with safe_open(filename=model_file, framework="pt", device=0) as file:
            assert isinstance(file, safe_open)
            part = file.get_slice("head")[:, :8]
        assert meter.bytes == 2 * total + part.nbytes
    assert enabled.hosts == ()
    assert_same(load_file(tmp_path / "copy"), tensors)


def test_other_calls_stay_the_references(model_file):
    reference = safe_open
    with tensorlift.enable():
        assert safe_open is not reference
        assert type(safe_open(model_file, "pt")) is type(safe_open(model_file, "np")) is reference
        with pytest.raises(safetensors.SafetensorError, match="device gpu is invalid"):
            safe_open(model_file, "pt", "gpu")


def test_errors_are_safetensors_own_too(model_file, cuda, tmp_path):
    with tensorlift.enable():
        on_gpu, file = load_file(model_file, cuda), safe_open(model_file, "pt", cuda)
        part = file.get_slice("head")
        model_file.write_bytes(b"<html></html>")
        for call in (
            lambda: load_file(model_file, cuda),
            lambda: file.get_tensor("absent"),
            lambda: part[0],
            lambda: save_file(on_gpu, tmp_path / "absent" / "w"),
        ):
            with pytest.raises(safetensors.SafetensorError) as caught:
                call()
            copy = pickle.loads(pickle.dumps(caught.value))
            assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
            assert isinstance(copy, tensorlift.SafetensorError)


def test_inner_block_leaves_the_outer_one_on():
    reference = safetensors.safe_open
    with tensorlift.enable() as outer:
        with tensorlift.enable():
            pass
        assert outer.hosts
    assert safetensors.safe_open is reference
    tensorlift.disable()


def test_hosts_attach_on_import_and_everything_is_restored(run_python):
    script = """
        import tensorlift
        enabled = tensorlift.enable()
        assert enabled.hosts == () and "torch" not in sys.modules
        from safetensors import safe_open
        assert enabled.hosts == ("safetensors",) and "torch" not in sys.modules
        from transformers import PreTrainedModel
        from diffusers import ModelMixin
        from peft import PeftModel

        def is_ours(value):
            if type(value) is type(is_ours):
                return "/_integrations/" in value.__code__.co_filename
            homes = issubclass(type(value), type) and (value.__module__, type(value).__module__)
            return "'tensorlift." in str(homes)

        def ours():
            owners = [it for name, it in list(sys.modules.items()) if "tensorlift" not in name]
            owners += (PreTrainedModel, ModelMixin, PeftModel)
            spaces = [dict(getattr(owner, "__dict__", {})) for owner in owners]
            return {name for space in spaces for name, value in space.items() if is_ours(value)}

        assert {"spawn_materialize", "load_model_dict_into_meta", "safe_save_file", "to"} < ours()
        assert enabled.hosts == ("safetensors", "accelerate", "transformers", "diffusers", "peft")
        tensorlift.disable()
        assert not ours() and "to" not in vars(PeftModel)
        assert not any(is_ours(type(finder)) for finder in sys.meta_path)
    """
    run_python(script)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("sys.modules['transformers'].__version__ = '6.0.0'", "version 6.0.0"),
        ("core.spawn_materialize = lambda pool, tensor: None", "takes other parameters"),
    ],
)
def test_unrecognised_host_is_left_alone_with_one_warning(run_python, change, cause):
    script = f"""
        import warnings, tensorlift
        from transformers import core_model_loading as core, modeling_utils as modeling
        {change}
        before = dict(vars(modeling)), dict(vars(core)), modeling.PreTrainedModel.to
        warnings.simplefilter("always", RuntimeWarning)
        for _ in range(2):
            with tensorlift.enable() as enabled:
                assert "transformers" not in enabled.hosts and "not to transformers" in str(enabled)
                assert before == (vars(modeling), vars(core), modeling.PreTrainedModel.to)
    """
    warned = run_python(script).stderr
    assert warned.count("tensorlift leaves transformers alone") == 1
    assert cause in warned


PROGRAM = """
import multiprocessing, sys

def report(who):
    import safetensors
    print(who, type(safetensors.safe_open).__name__ != "type", flush=True)

if __name__ == "__main__":
    report(sys.argv[1:])
    worker = multiprocessing.get_context("spawn").Process(target=report, args=["worker"])
    worker.start()
    worker.join()
    sys.exit(3 * ("--fail" in sys.argv))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, "-m", "tensorlift", "run"]
    return lambda *words: subprocess.run([*command, *words], capture_output=True, text=True)


@pytest.mark.parametrize("start", [["program.py"], ["-m", "program"]], ids=" ".join)
def test_run_passes_arguments_and_status_and_reaches_workers(run, start):
    result = run(*start, "--help", "-m", "--", "--fail")
    assert result.stdout == "['--help', '-m', '--', '--fail'] True\nworker True\n", result.stderr
    assert result.returncode == 3


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_run_under_torchrun(run):
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = run("torchrun", *local, "--nproc-per-node=2", "program.py")
    assert result.stdout.count("True") == 4, result.stderr


def test_run_keeps_the_users_sitecustomize(run, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 7")
    (tmp_path / "show.py").write_text("import sitecustomize; print(sitecustomize.MINE)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    assert run("show.py").stdout == "7\n"


def test_run_of_a_missing_script(run):
    result = run("absent.py")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "absent.py" in result.stderr
