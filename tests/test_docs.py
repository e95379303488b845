"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import tensorlift

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(it, comments=True)[1:] for it in lines if it.startswith("tensorlift ")]


def with_examples(page):
    marks = [pytest.mark.hub] * ("hf://" in "".join(blocks(page, "python")))
    marks += [pytest.mark.gpu] * torch.cuda.is_available()
    return pytest.param(page, id=page.stem, marks=marks)


def offloading(script, request):
    """On a GPU, real or fake, with budgets that are as short of these models as of large ones."""
    start = "import tensorlift\nfrom support.offloading import Watch\n"
    if not torch.cuda.is_available():
        library = request.getfixturevalue("fake_driver").path
        start += f"from support.fake_gpu import FakeGpu\nFakeGpu({library!r}).install()\n"
    start += "tensorlift.offload = watch = Watch(tensorlift.offload)\n"
    return f"{start}{script.replace('8 << 30', '400_000')}\nwatch.check()\n"


@pytest.fixture(scope="session")
def example_files(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("examples")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder / "Llama-3-8B", max_shard_size="300kB")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    tensorlift.save(model, folder / "model.safetensors")
    tensorlift.save(torch.nn.Linear(4096, 4096), folder / "linear.safetensors")
    attention = {name: torch.rand(4096, 4096).half() for name in "qkv"}
    tensorlift.save(attention, folder / "attention.safetensors", durable=False)
    (folder / "my").mkdir()
    for program in ("train.py", "my/server.py"):
        (folder / program).write_text("import sys; assert 'tensorlift' in sys.modules")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [with_examples(it) for it in PAGES if blocks(it, "python") or commands(it)]
)
def test_examples_run(page, example_files, fork_server, tmp_path, request):
    shutil.copytree(example_files, tmp_path, copy_function=os.link, dirs_exist_ok=True)
    script = "\n".join(blocks(page, "python"))
    if "tensorlift.offload(" in script:
        script = offloading(script, request)
    elif not torch.cuda.is_available():
        script = script.replace('"cuda"', '"cpu"')
    if "s3://" in script:
        request.getfixturevalue("s3")
        script = script.replace("s3://models", "s3://bench").replace('"models"', '"bench"')
    (tmp_path / "example.py").write_text(script)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, "--nproc-per-node=2"] if script.startswith("# torchrun") else []
    runs = [[*launcher, "example.py"]] if script else []
    # The benchmark takes minutes, so only its flags are checked here.
    runs += [["-m", "tensorlift", *it, *["--help"] * (it[0] == "bench")] for it in commands(page)]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "USE_TF": "0"}
    for arguments in runs:
        result = fork_server.run(*arguments, environments=[environment], cwd=tmp_path, timeout=250)
        assert result.returncode == 0, f"{arguments}\n{result.stderr}"


@pytest.mark.slow
@pytest.mark.parametrize("program", EXAMPLES, ids=lambda program: program.stem)
def test_example_programs_run(program, fork_server, tmp_path):
    def output():
        result = fork_server.run(program, environments=[{"USE_TF": "0"}], cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert f"]({program.name})" in (program.parent / "README.md").read_text()
    assert output()
    if program.stem == "resume_training":
        assert output().startswith("Starting after step 50")


def test_the_reference_has_every_public_name():
    listed = re.findall(
        r"^::: tensorlift\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    assert {*tensorlift.__all__, "open", "distributed"} <= set(listed)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "SECURITY.md", ROOT / "examples/README.md"], ids=lambda page: page.stem
)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]
