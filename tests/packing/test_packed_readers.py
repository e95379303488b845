"""Every reader sees the real tensors of a packed file."""

import importlib.util

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import assert_same, raw
from support.indices import valid_indices
from support.packed import FRAME, PACKED_NAMES, StoredFile, weights

import tensorlift
import tensorlift.torch
from tensorlift import IO, Part
from tensorlift._encodings import PACKED
from tensorlift._pump import _native


@pytest.fixture
def unpacked_on(monkeypatch):
    """The decoders that have run."""
    used = set()
    for place in ("host", "gpu"):
        real = getattr(_native, f"unpack_on_{place}")
        spy = lambda *arguments, real=real, place=place: used.add(place) or real(*arguments)  # noqa: E731
        monkeypatch.setattr(_native, f"unpack_on_{place}", spy)
    return used


@pytest.fixture
def small_scratch(monkeypatch):
    """So that small tensors take many spans and steps."""
    for module in ("_encodings.spans", "_load.decode"):
        monkeypatch.setattr(f"tensorlift.{module}.SPAN_BYTES", 200_000)
    monkeypatch.setattr("tensorlift._encodings.spans._STRAIGHT_SPAN_BYTES", 4 * FRAME)
    monkeypatch.setattr("tensorlift._load.plan.SLAB_BYTES", 8 * FRAME)


@pytest.mark.native
def test_load_reads_fewer_bytes_and_unpacks_where_the_tensors_are(
    packed_file, model, device, route, unpacked_on
):
    progress = []
    with tensorlift.open(packed_file) as checkpoint:
        assert_same(checkpoint.load(device=device, progress=lambda *it: progress.append(it)), model)
        info, stored = checkpoint["embedding"], sum(it.stored_nbytes for it in checkpoint.values())
    assert unpacked_on == {route}
    assert (info.dtype, info.shape, info.nbytes) == ("BF16", (1100, 1021), 2 * 1100 * 1021)
    assert info.stored_nbytes == len(StoredFile(packed_file).bytes_of("embedding"))
    assert (checkpoint.report.route, checkpoint.report.bytes_read) == (route, stored)
    assert progress[-1] == (stored, stored)


@pytest.mark.parametrize("io", [IO(threads=7), IO(pump=False), IO(direct=True), IO(cache="bypass")])
def test_any_settings(packed_file, model, device, io, small_scratch):
    assert_same(tensorlift.load(packed_file, device=device, io=io), model)
    assert_same(tensorlift.load(packed_file, device=device, io=io, verify=True), model)


@pytest.mark.parametrize("read_ahead", [0, 1 << 30])
def test_stream(packed_file, model, device, read_ahead, small_scratch):
    stream = tensorlift.stream(packed_file, device=device, read_ahead_bytes=read_ahead)
    assert_same({name: tensor.clone() for name, tensor in stream}, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.bfloat16])
def test_casts_equal_those_of_the_plain_file(packed_file, model, device, dtype, small_scratch):
    found = tensorlift.load(packed_file, device=device, dtype=dtype, verify=True)
    for name in PACKED_NAMES:
        expected = model[name].to(dtype)
        torch.testing.assert_close(found[name].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=60)
@given(data=st.data(), name=st.sampled_from(sorted(PACKED_NAMES)), verify=st.booleans())
def test_any_index(packed_file, model, device, small_scratch, data, name, verify):
    index = data.draw(valid_indices(model[name].shape))
    found = tensorlift.load(packed_file, device=device, select={name: index}, verify=verify)
    assert_same(found, {name: model[name][index]})


@pytest.mark.parametrize("index", [Part(1, 1, 2), np.s_[1:], np.s_[::3, ::2]])
def test_a_part_that_reads_every_frame_is_checked(packed_file, device, index, small_scratch):
    stored, select = StoredFile(packed_file), {"embedding": index}
    stored.bytes_of("embedding")[1] ^= 1  # The commonest exponent of the first frame.
    stored.write(packed_file)
    with pytest.raises(tensorlift.ChecksumError, match="'embedding'"):
        tensorlift.load(packed_file, device=device, select=select)
    tensorlift.load(packed_file, device=device, select=select, verify=False)


def test_rows_read_only_their_frames(packed_file, model, device):
    frames = StoredFile(packed_file).record["tensors"]["embedding"]["frames"]
    with tensorlift.open(packed_file) as checkpoint:
        found = checkpoint.load(device=device, select={"embedding": Part(0, 1, 4)})
    assert_same(found, {"embedding": model["embedding"][275:550]})
    assert checkpoint.report.bytes_read == sum(frames[1:3])


def test_load_into_odd_places(packed_file, model, place, small_scratch):
    target = place({name: torch.zeros_like(it) for name, it in model.items()})
    flat = place({"w": torch.ones(4099, dtype=torch.bfloat16)})["w"]
    target["norm"] = flat[1:-1]
    target["embedding"] = place({"w": torch.zeros(1021, 1100, dtype=torch.bfloat16)})["w"].T
    tensorlift.load_into(target, packed_file)
    assert_same(target, model)
    assert flat[0] == flat[-1] == 1


def test_numpy(packed_file, model):
    select = {"embedding": ..., "master": np.s_[1:, ::2]}
    found = tensorlift.load(packed_file, framework="numpy", select=select)
    for name, index in select.items():
        assert found[name].shape == model[name][index].shape
        assert raw(found[name]) == raw(model[name][index])


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax(packed_file, run_python):
    script = """
        import numpy as np, tensorlift
        select = {"embedding": ..., "master": np.s_[1:, ::2]}
        found = tensorlift.load(sys.argv[1], framework="jax", select=select)
        for name, array in tensorlift.load(sys.argv[1], framework="numpy", select=select).items():
            assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype)
            assert np.asarray(found[name]).tobytes() == array.tobytes()
    """
    run_python(script, packed_file)


def test_meta(packed_file):
    assert tensorlift.load(packed_file, device="meta")["embedding"].shape == (1100, 1021)


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_safetensors_calls(packed_file, model, device, backend):
    assert_same(tensorlift.torch.load_file(packed_file, device, backend=backend), model)
    with tensorlift.safe_open(packed_file, "pt", device, backend=backend) as file:
        assert_same({name: file.get_tensor(name) for name in sorted(model)}, model)
        part = file.get_slice("embedding")
        assert (part.get_dtype(), part.get_shape()) == ("BF16", [1100, 1021])
        for index in (np.s_[3:900, 5::2], -1, [700], [5, 1000, 5]):
            assert_same({"w": part[index]}, {"w": model["embedding"][index]})


def test_bytes_in_memory(packed_file, model):
    assert_same(tensorlift.torch.load(packed_file.read_bytes()), model)
    found = {name: it["data"] for name, it in tensorlift.deserialize(packed_file.read_bytes())}
    assert found == {name: raw(tensor) for name, tensor in model.items()}


def test_enable_gives_safetensors_the_real_tensors(packed_file, model):
    with tensorlift.enable():
        assert_same(safetensors.torch.load_file(packed_file), model)
    assert safetensors.torch.load_file(packed_file)["norm"].dtype == torch.uint8


def test_enable_unpacks_a_file_that_was_read_into_memory(packed_file, model):
    """That is how transformers and diffusers load with `disable_mmap=True`."""
    content, plain = packed_file.read_bytes(), {"w": model["norm"]}
    with tensorlift.enable():
        assert_same(safetensors.torch.load(content), model)
        assert_same(safetensors.torch.load(safetensors.torch.save(plain)), plain)
        with pytest.raises(safetensors.SafetensorError, match="cut short"):
            safetensors.torch.load(content[:-1])
    assert safetensors.torch.load(content)["norm"].dtype == torch.uint8


def test_bucket(s3, model, device):
    tensorlift.save(model, s3.url, pack=True, checksums=True, max_shard_bytes=2 << 20)
    assert_same(tensorlift.load(s3.url, device=device), model)
    assert s3.proxy.fetched < 0.85 * sum(it.nbytes for it in model.values())
    found = tensorlift.load(s3.url, device=device, select={"master": Part(2, 1, 3)}, verify=True)
    assert_same(found, {"master": model["master"].chunk(3, 2)[1]})


def test_more_than_all_scratch_memory(tmp_path, cuda, request):
    base = weights(1000, 4099)
    tensors = {f"w{n}": base.roll(n, 1).repeat(1 + n % 5, 1) for n in range(15)}
    tensorlift.save(tensors, tmp_path, pack=True, durable=False)
    peaks = []
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        found = tensorlift.load(tmp_path, device=cuda)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    else:
        gpu = request.getfixturevalue("fake_gpu")
        before = gpu.count("live_bytes")
        gpu.on_allocate = lambda *_: peaks.append(gpu.count("live_bytes") - before)
        found = tensorlift.load(tmp_path, device=cuda)
    assert max(peaks) - sum(it.nbytes for it in tensors.values()) <= 256 << 20
    for name, tensor in tensors.items():
        assert torch.equal(found[name].cpu().view(torch.int16), tensor.view(torch.int16))


def test_a_gpu_without_the_kernel_gets_values_from_the_host(
    packed_file, model, fake_gpu, unpacked_on
):
    fake_gpu.fail("cuModuleLoadData", code=222)
    try:
        with pytest.warns(RuntimeWarning, match="cannot unpack on this GPU"):
            assert_same(tensorlift.load(packed_file, device="cuda:1"), model)
    finally:
        PACKED.codec.runs_on.cache_clear()
    assert unpacked_on == {"host"}


def test_a_failed_launch_names_the_file(packed_file, fake_gpu):
    fake_gpu.fail("cuLaunchKernel")
    with pytest.raises(tensorlift.TransferError, match=r"packed\.safetensors.*cuLaunchKernel"):
        tensorlift.load(packed_file, device="cuda")


@pytest.mark.parametrize("metadata", [None, {}, {"modelspec.hash_sha256": "0x1", "é": "\n"}])
@pytest.mark.parametrize("checksums", [False, True])
def test_convert_gives_the_very_files_of_a_save(cli, tmp_path, model, metadata, checksums):
    plain, packed, a, b, c = (tmp_path / f"{name}.safetensors" for name in "12abc")
    tensorlift.save(model, plain, metadata=metadata, checksums=checksums, durable=False)
    tensorlift.save(model, packed, metadata=metadata, checksums=checksums, durable=False, pack=True)
    flag = "--checksums" if checksums else "--no-checksums"
    assert ", packed" in cli("convert", "--pack", flag, plain, a).out
    assert ", packed" not in cli("convert", "--unpack", flag, packed, b).out
    cli("convert", flag, packed, c)
    assert a.read_bytes() == c.read_bytes() == packed.read_bytes()
    assert b.read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("metadata", [None, {"k": "v"}])
def test_checksums_come_and_go_with_packing(cli, tmp_path, model, metadata):
    plain, packed, back = (tmp_path / f"{name}.safetensors" for name in "abc")
    tensorlift.save(model, plain, metadata=metadata, durable=False)
    assert "with checksums" in cli("convert", "--pack", plain, packed).out
    cli("convert", "--unpack", packed, back)
    assert back.read_bytes() == plain.read_bytes()


def test_shards_are_cut_by_real_size(cli, tmp_path, model):
    for name in ("plain", "packed"):
        tensorlift.save(model, tmp_path / name, max_shard_bytes=2_400_000, pack=name == "packed")
    cli("convert", "--unpack", "--max-shard-size=2400000", tmp_path / "packed", tmp_path / "back")
    plain, packed, back = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("plain", "packed", "back")
    )
    assert len(plain) > 2
    assert plain.keys() == packed.keys()
    assert plain == back
    assert_same(tensorlift.load(tmp_path / "packed"), model)


def test_inspect_verify_and_diff(cli, packed_file, tmp_path, model):
    tensorlift.save(model, plain := tmp_path / "plain.safetensors")
    shown = cli("inspect", "--json", packed_file).json
    assert shown["tensors"]["master"]["shape"] == [5, 61, 1001]
    assert shown["stored_bytes"] < shown["bytes"] == cli("inspect", "--json", plain).json["bytes"]
    assert "Packed: 4 tensors" in cli("inspect", packed_file).out
    cli("diff", plain, packed_file)
    cli("verify", packed_file)

    tensorlift.save(model, packed_file, pack=True, checksums=False)
    stored = StoredFile(packed_file)
    stored.bytes_of("norm")[8] ^= 1
    done = cli("verify", stored.write(packed_file), status=1)
    assert "'norm' is damaged" in done.out + done.err
