"""A folder that transformers or diffusers loads gives the same tensors here."""

import errno
import json
import os
import resource
import shutil
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support.files import assert_same, open_descriptors, write_file, write_sharded
from support.proxy import Server, reply
from support.repositories import llama, unet

import tensorlift

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tensorlift")

ONE, TWO = {"a": torch.ones(2), "b": torch.ones(3)}, {"a": torch.zeros(2)}
INDEX = "model.safetensors.index.json"
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


@pytest.fixture
def sharded(tmp_path):
    llama().save_pretrained(tmp_path / "model", max_shard_size="6kB")
    return tmp_path / "model"


def from_pretrained(folder):
    return type(llama()).from_pretrained(folder).state_dict()


def edit_json(path, change):
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def edit_shard(folder, number, change):
    path = sorted(folder.glob("model-*"))[number]
    change(tensors := {name: it.clone() for name, it in load_file(path).items()})
    save_file(tensors, path, {"format": "pt"})
    return path.name


def point(folder, name, file):
    edit_json(folder / INDEX, lambda it: it["weight_map"].update({name: file}))


def test_consolidated_beside_an_index(sharded, s3):
    write_file(sharded / "consolidated.safetensors", ONE)
    s3.upload(sharded)
    for location in (sharded, s3.url):
        assert_same(tensorlift.load(location), from_pretrained(sharded))
        assert_same(dict(tensorlift.stream(location, stem="consolidated")), ONE)
    target = {name: torch.zeros_like(it) for name, it in ONE.items()}
    tensorlift.load_into(target, sharded, stem="consolidated")
    assert_same(target, ONE)
    with pytest.raises(tensorlift.FormatError, match=r"no stem 'typo', only 'consolidated"):
        tensorlift.open(sharded, stem="typo")
    with pytest.raises(ValueError, match="not a folder"):
        tensorlift.open(sharded / INDEX, stem="model")
    next(sharded.glob("model-*")).unlink()
    with pytest.raises(FileNotFoundError, match=r"missing.*stem='consolidated'"):
        tensorlift.open(sharded)


@pytest.mark.parametrize("other", ["adapter_model", "optimizer", "a"])
def test_librarys_own_stem_wins_and_the_other_is_named(sharded, other):
    write_file(sharded / f"{other}.safetensors", ONE)
    with pytest.warns(UserWarning, match=f"{other}.safetensors.*stem='{other}'"):
        assert_same(tensorlift.load(sharded), from_pretrained(sharded))
    assert_same(tensorlift.load(sharded, stem="model"), from_pretrained(sharded))


def test_config_settles_what_the_names_do_not(sharded):
    write_file(sharded / "diffusion_pytorch_model.safetensors", ONE)
    with pytest.warns(UserWarning, match="stem="):
        assert_same(tensorlift.load(sharded), from_pretrained(sharded))
    save_file(llama(seed=1).state_dict(), sharded / "best.safetensors")
    edit_json(
        sharded / "config.json", lambda it: it.update(transformers_weights="best.safetensors")
    )
    assert_same(tensorlift.load(sharded), from_pretrained(sharded))
    (sharded / "config.json").unlink()
    with pytest.raises(tensorlift.FormatError, match=r"several checkpoints.*stem="):
        tensorlift.load(sharded)


def test_dot_in_a_name_is_no_variant(tmp_path):
    write_file(tmp_path / "sd_v1.safetensors", ONE)
    write_file(tmp_path / "sd_v1.fp16.safetensors", TWO)
    assert_same(tensorlift.load(tmp_path), ONE)
    write_file(tmp_path / "sd_v1.5.safetensors", TWO)
    with pytest.warns(UserWarning, match=r"sd_v1\.5\.safetensors.*stem="):
        assert_same(tensorlift.load(tmp_path), ONE)
    assert_same(tensorlift.load(tmp_path, stem="sd_v1"), ONE)
    for how in ({"stem": "sd_v1.5"}, {"variant": "5"}, {"stem": "sd_v1", "variant": "fp16"}):
        assert_same(tensorlift.load(tmp_path, **how), TWO)


@settings(max_examples=60)
@given(
    st.sets(st.sampled_from(["a", "a.1", "a.1.2", "b", "b.fp16", "model", "model.x"]), min_size=1)
)
def test_no_unrelated_checkpoint_is_passed_over_in_silence(tmp_path_factory, labels):
    folder = tmp_path_factory.mktemp("folder")
    for label in labels:
        write_file(folder / f"{label}.safetensors", {label: torch.ones(1)})
    for label in labels:
        assert list(tensorlift.load(folder, stem=label)) == [label]
    stems = {it.removesuffix(".fp16").removesuffix(".x") for it in labels}
    with warnings.catch_warnings(action="error"):
        try:
            tensorlift.open(folder).close()
        except (UserWarning, tensorlift.FormatError):
            silent = False
        else:
            silent = True
    assert silent == (len(stems) == 1)


def test_repeated_name_takes_the_copy_that_the_index_names(sharded, cli):
    last = edit_shard(sharded, -1, lambda it: it.update({EMBEDDING: torch.rand(32, 16)}))
    with pytest.raises(tensorlift.FormatError, match=r"different tensors named.*--exclude"):
        tensorlift.load(sharded)
    point(sharded, EMBEDDING, last)
    assert_same(tensorlift.load(sharded), from_pretrained(sharded))
    assert tensorlift.open(sharded)[EMBEDDING].file == str(sharded / last)
    assert "another shard's copy" in cli("verify", sharded).out


def test_advice_on_a_stale_copy_works_and_an_equal_copy_needs_none(sharded, cli):
    expected = {name: it.clone() for name, it in from_pretrained(sharded).items()}
    edit_shard(sharded, -1, lambda it: it.update({EMBEDDING: expected[EMBEDDING]}))
    assert_same(tensorlift.load(sharded), expected)
    last = sharded / edit_shard(sharded, -1, lambda it: it[EMBEDDING].add_(1))
    cli("convert", last, last, "--force", "--exclude", EMBEDDING)
    assert_same(tensorlift.load(sharded), expected)


@pytest.mark.parametrize("fault", ["omits", "misplaces", "names a ghost"])
def test_index_that_is_out_of_date(sharded, cli, fault):
    first = min(it.name for it in sharded.glob("model-*"))
    if fault == "omits":
        edit_json(sharded / INDEX, lambda it: it["weight_map"].pop(NORM))
    else:
        point(sharded, NORM if fault == "misplaces" else "model.norm.ghost", first)
    with pytest.warns(UserWarning, match=r"disagrees.*model\.norm"):
        assert_same(tensorlift.load(sharded), from_pretrained(sharded))
    assert "model.norm" in cli("verify", sharded, status=1).err


def test_lost_weights_are_refused_where_transformers_makes_them_up(sharded):
    edit_shard(sharded, -1, lambda it: it.pop(NORM))
    with pytest.raises(tensorlift.FormatError, match=rf"lacks '{NORM}'.*list of their paths"):
        tensorlift.load(sharded)
    assert NORM not in tensorlift.load(sorted(sharded.glob("model-*")))


def write_older_variant(folder, model):
    model.save_pretrained(folder, max_shard_size="4kB")
    index = folder / "diffusion_pytorch_model.safetensors.index.json"
    for shard in folder.glob("*.safetensors"):
        shard.rename(shard.with_suffix(".fp16.safetensors"))
    older = folder / "diffusion_pytorch_model.safetensors.fp16.index.json"
    older.write_text(index.read_text().replace('.safetensors"', '.fp16.safetensors"'))
    index.unlink()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_older_names_of_a_sharded_variant(tmp_path, web, cli):
    write_older_variant(folder := web.root / "unet", model := unet())
    expected = type(model).from_pretrained(folder, variant="fp16").state_dict()
    for location in (folder, f"{web.url}/unet/"):
        assert_same(tensorlift.load(location, variant="fp16"), expected)
    assert_same(tensorlift.load(folder), expected)

    shutil.copytree(folder, copy := tmp_path / "copy")
    cli("convert", copy, copy, "--force", "--to-variant", "fp16", "--dtype", "fp16")
    assert sorted(os.listdir(copy)) == ["config.json", "diffusion_pytorch_model.fp16.safetensors"]


def test_shards_that_diffusers_saved_over_one_file_are_taken(tmp_path, cli):
    (older := unet()).save_pretrained(tmp_path)
    (newer := unet(1)).save_pretrained(tmp_path, max_shard_size="6kB")
    assert_same(type(newer).from_pretrained(tmp_path).state_dict(), newer.state_dict())
    with pytest.warns(UserWarning, match="index.json', which diffusers prefers"):
        assert_same(tensorlift.load(tmp_path), newer.state_dict())
    assert "which diffusers prefers" in cli("inspect", tmp_path).err

    shards = sorted(tmp_path.glob("*-of-*"))
    os.truncate(shards[0], 100)
    assert shards[0].name in cli("verify", tmp_path, status=1).err
    for shard in shards:  # As diffusers does when it saves one file again. It leaves the index.
        shard.unlink()
    with pytest.warns(UserWarning, match="holds both"):
        assert_same(tensorlift.load(tmp_path), older.state_dict())
    cli("verify", tmp_path)


@pytest.mark.parametrize("name", ["MODEL.SAFETENSORS", "flux.sft", "ae.SFT"])
def test_other_suffixes(tmp_path, s3, cli, name):
    write_file(tmp_path / name, ONE)
    s3.upload(tmp_path)
    for location in (tmp_path, s3.url, f"{s3.url}/{name}"):
        assert_same(tensorlift.load(location), ONE)
    cli("convert", tmp_path, tmp_path, "--force")
    assert os.listdir(tmp_path) == [name.partition(".")[0] + ".safetensors"]


def test_other_suffix_does_not_displace_what_loaded_without_it(tmp_path):
    write_file(tmp_path / "lora.safetensors", ONE)
    write_file(tmp_path / "model.sft", TWO)
    with pytest.warns(UserWarning, match="model.sft"):
        assert_same(tensorlift.load(tmp_path), ONE)


@pytest.mark.parametrize("suffix", [".part", ".crdownload", ".incomplete"])
def test_unfinished_download(tmp_path, cli, suffix):
    write_file(tmp_path / f"model.safetensors{suffix}", ONE)
    with pytest.raises(tensorlift.FormatError, match=rf"\{suffix}' is an unfinished download"):
        tensorlift.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="unfinished download"):
        tensorlift.load(tmp_path / "model.safetensors")
    assert "unfinished download" in cli("verify", tmp_path, status=1).err


@pytest.mark.parametrize("pattern", [INDEX, "model-00002*"])
def test_broken_link(sharded, pattern):
    (file := next(sharded.glob(pattern))).unlink()
    file.symlink_to("../../blobs/0123")
    with pytest.raises(FileNotFoundError, match=rf"broken link to '../../blobs/0123'.*{file.name}"):
        tensorlift.load(sharded)


@pytest.mark.parametrize("text", ["Entry not found", "401\n", "Zugriff verweigert: ungültig\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_in_place_of_the_file(tmp_path, text, encoding):
    (tmp_path / "model.safetensors").write_bytes(text.encode(encoding))
    with pytest.raises(tensorlift.FormatError, match=f"this is text.*starts with '{text.strip()}'"):
        tensorlift.load(tmp_path)


@pytest.mark.parametrize("path", ["model.safetensors", INDEX, "folder"])
def test_login_page_in_place_of_the_file(path):
    def answer(handler):
        if not handler.path.startswith("/login"):
            return reply(handler, 302, {"location": "/login"})
        page = b"<!DOCTYPE html><title>Sign in</title> topsecret123"
        handler.send_response_only(200)
        handler.send_header("transfer-encoding", "chunked")
        handler.end_headers()
        handler.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(page), page))

    refusal = pytest.raises(tensorlift.FormatError, match=r"web page.*Sign in")
    with Server(answer) as server, refusal as caught:
        tensorlift.load(f"{server.url}/{path}?token=topsecret123")
    assert "topsecret" not in str(caught.value)


def test_more_shards_than_descriptors(tmp_path):
    write_sharded(tmp_path, {str(n): torch.ones(1) for n in range(300)}, 300)
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), open_descriptors()
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        for location in (tmp_path, sorted(tmp_path.glob("*.safetensors"))):
            with pytest.raises(OSError, match=r"has 300.* 256 .*ulimit -n") as caught:
                tensorlift.open(location)
            assert caught.value.errno == errno.EMFILE
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert open_descriptors() == before


def test_misspelt_dtype_lists_the_choices(model_file):
    with pytest.raises(ValueError, match=r"'bfloat61'.*float32, bfloat16, float16"):
        tensorlift.load(model_file, dtype="bfloat61")
