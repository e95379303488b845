"""`select=`, `dtype=` and device maps."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import DTYPES, assert_same, bytes_read_by_process, random_tensor, write_file
from support.indices import shapes, valid_indices, wide_shapes

import tensorlift
from tensorlift import IO, Part

tunings = st.builds(
    IO,
    threads=st.sampled_from([None, 1, 5]),
    chunk_bytes=st.sampled_from([None, 64 << 10]),
    cache=st.sampled_from(["auto", "bypass"]),
    pump=st.sampled_from([None, None, False]),
)


@settings(max_examples=300)
@given(data=st.data(), io=tunings, in_memory=st.booleans(), shift=st.integers(0, 7))
def test_any_indices_equal_numpys(tmp_path, device, data, io, in_memory, shift):
    dtypes = st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64])
    specs = data.draw(st.lists(st.tuples(shapes | wide_shapes, dtypes), min_size=1, max_size=3))
    tensors = {f"t{n}": random_tensor(*spec, seed=n) for n, spec in enumerate(specs)}
    select = {name: data.draw(valid_indices(tensor.shape)) for name, tensor in tensors.items()}
    path = write_file(tmp_path / "w.safetensors", tensors, shift=shift)
    with tensorlift.open(path.read_bytes() if in_memory else path, io=io) as checkpoint:
        loaded = checkpoint.load(device=device, select=select)
    expected = {n: torch.from_numpy(np.array(t.numpy()[select[n]])) for n, t in tensors.items()}
    assert_same(loaded, expected)
    assert checkpoint.report.bytes_read == sum(t.nbytes for t in expected.values())


@given(data=st.data(), shape=shapes.filter(len), of=st.integers(1, 8))
def test_parts_are_torchs_chunks(tmp_path, data, shape, of):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    tensor = random_tensor(shape)
    path = write_file(tmp_path / "w.safetensors", {"w": tensor})
    chunks = [*tensor.chunk(of, dim), *[tensor.narrow(dim, 0, 0)] * of]
    for index in range(of):
        part = tensorlift.load(path, select={"w": Part(dim, index, of)})
        assert_same(part, {"w": chunks[index]})


@pytest.mark.parametrize(("width", "read_through"), [(4096 + 512, True), (4097 + 512, False)])
def test_gaps_of_up_to_a_page_are_read_through(tmp_path, width, read_through):
    path = write_file(tmp_path / "w.safetensors", {"w": random_tensor((1000, width), torch.uint8)})
    with tensorlift.open(path) as checkpoint:
        checkpoint.load()
        before = bytes_read_by_process()
        checkpoint.load(select={"w": np.s_[:, :512]})
        read = bytes_read_by_process() - before
    assert read == pytest.approx(1000 * (width if read_through else 512), rel=0.05)


@pytest.mark.parametrize(
    ("index", "kind", "cause"),
    [
        (10**6, IndexError, "out of range"),
        ((0, 0, 0), IndexError, "too many"),
        (Part(2, 0, 2), IndexError, "no dimension 2"),
        (np.s_[::-1], ValueError, "positive"),
        ([0, 1], TypeError, "not list"),
        (True, TypeError, "not bool"),
    ],
    ids=str,
)
def test_bad_index_names_the_file_and_the_tensor(model_file, index, kind, cause):
    with pytest.raises(kind, match=f"model.safetensors: .*'head'.*{cause}") as caught:
        tensorlift.load(model_file, select={"head": index})
    assert isinstance(caught.value, tensorlift.MismatchError)


@pytest.mark.parametrize("arguments", [(0, 2, 2), (0, -1, 2), (0, 0, 0)])
def test_part_that_does_not_exist(arguments):
    with pytest.raises(ValueError, match="index < of"):
        Part(*arguments)


@pytest.mark.parametrize("pump", [None, False])
def test_verify_reads_the_whole_of_a_part(tmp_path, tensors, device, pump):
    tensorlift.save(tensors, path := tmp_path / "w.safetensors", checksums=True)
    select = {"head": Part(1, 0, 4), "embedding": ..., "mask": np.s_[:0]}
    options = {"device": device, "select": select, "verify": True, "io": IO(pump=pump)}
    loaded = tensorlift.load(path, **options, dtype=torch.bfloat16)
    assert_same({"head": loaded["head"]}, {"head": tensors["head"][:, :256]})
    content = bytearray(path.read_bytes())
    content[content.find(tensors["head"][9, 512:].view(torch.uint8).numpy().tobytes())] ^= 1
    with pytest.raises(tensorlift.ChecksumError, match="of 'head' does"):
        tensorlift.load(content, **options)


def without_nans(tensor):
    """torch's own casts differ in the bits that they give a NaN."""
    return tensor.nan_to_num(posinf=torch.inf, neginf=-torch.inf) if is_cast(tensor) else tensor


def is_cast(tensor):
    return tensor.is_floating_point() and tensor.itemsize > 1


@pytest.mark.parametrize("pump", [None, False])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double, torch.float8_e5m2])
def test_cast_equals_to_and_spares_other_dtypes(tmp_path, device, place, dtype, pump):
    tensors = {
        f"{kind} {shape}": without_nans(random_tensor(shape, kind))
        for kind in DTYPES
        for shape in [(33, 7), (0, 2), (1,)]
    } | {"scalar": torch.tensor(0.1)}
    path = write_file(tmp_path / "w.safetensors", tensors, shift=1)
    loaded = tensorlift.load(path, device=device, dtype=dtype, io=IO(pump=pump))
    assert_same(loaded, {n: t.to(dtype) if is_cast(t) else t for n, t in place(tensors).items()})


def test_large_cast_of_a_part_takes_the_pump(tmp_path, device, route):
    tensors = {"w": torch.randn(3, 3000, 4100), "v": torch.randn(9_000_001)}
    with tensorlift.open(write_file(tmp_path / "w.safetensors", tensors)) as checkpoint:
        loaded = checkpoint.load(
            device=device, dtype="bfloat16", select={"w": np.s_[1:, :, 7:], "v": ...}
        )
    assert checkpoint.report.route == route
    assert_same(loaded, {"w": tensors["w"][1:, :, 7:].bfloat16(), "v": tensors["v"].bfloat16()})


def test_cast_takes_bounded_scratch(tmp_path, fake_gpu):
    tensor = torch.arange(80 << 20, dtype=torch.float32)
    tensorlift.save({"w": tensor}, path := tmp_path / "w.safetensors", durable=False)
    sizes = []
    fake_gpu.on_allocate = lambda _, size: sizes.append(size)
    loaded = tensorlift.load(path, device="cuda", dtype=torch.bfloat16)
    assert sum(sizes) - loaded["w"].nbytes <= 256 << 20
    assert fake_gpu.count("copied_bytes") == tensor.nbytes
    assert torch.equal(loaded["w"], tensor.bfloat16())


@pytest.mark.parametrize("kinds", [(torch.bfloat16, torch.half), (torch.half, torch.bfloat16)])
def test_every_value_is_cast_between_the_halves(tmp_path, cuda, kinds):
    values = torch.arange(1 << 16).to(torch.int16).view(kinds[0]).repeat(40, 1)
    values = without_nans(values)
    tensorlift.save({"w": values}, path := tmp_path / "w.safetensors", checksums=True)
    options, expected = {"device": cuda, "dtype": kinds[1]}, values.to(kinds[1])
    assert_same(tensorlift.load(path, **options, verify=True), {"w": expected})
    assert_same(dict(tensorlift.stream(path, **options)), {"w": expected})
    part = tensorlift.load(path, **options, select={"w": np.s_[1:, 3::2]})
    assert_same(part, {"w": expected[1:, 3::2]})
    part["w"].zero_()
    tensorlift.load_into(part, path, select={"w": np.s_[1:, 2:-1:2]})
    assert_same(part, {"w": expected[1:, 2:-1:2]})


def test_cast_between_the_halves_takes_no_scratch(tmp_path, fake_gpu):
    tensor = torch.randn(1 << 20).bfloat16()
    path, sizes = write_file(tmp_path / "w.safetensors", {"w": tensor}), []
    fake_gpu.on_allocate = lambda _, size: sizes.append(size)
    loaded = tensorlift.load(path, device="cuda", dtype=torch.half)
    tensorlift.load_into(loaded, path)
    assert (sizes, fake_gpu.count("copied_bytes")) == ([tensor.nbytes], 2 * tensor.nbytes)
    assert_same(loaded, {"w": tensor.half()})


def test_cast_for_numpy(model_file, tensors):
    loaded = tensorlift.load(model_file, framework="numpy", dtype=ml_dtypes.bfloat16)
    with np.errstate(all="ignore"):
        expected = tensors["embedding"].numpy().astype(ml_dtypes.bfloat16)
    assert loaded["embedding"].tobytes() == expected.tobytes()
    assert loaded["step"].dtype == np.int64


@pytest.mark.parametrize("dtype", [torch.int8, torch.complex64, "F4", "F8", np.int32], ids=str)
def test_dtype_must_be_floating(model_file, dtype):
    with pytest.raises(ValueError, match="floating"):
        tensorlift.load(model_file, dtype=dtype)


def test_device_map_goes_by_the_longest_whole_prefix(model_file, tensors, fake_gpu):
    devices = {"": "cpu", "layer": "cuda:0", "layer.1": "cuda:1", "head": "meta"}
    with tensorlift.open(model_file) as checkpoint:
        loaded = checkpoint.load(device=devices)
    assert checkpoint.report.route == "gpu"
    found = {n: fake_gpu.device_of(loaded[n]).name for n in ("mask", "layer.1", "layer.10", "head")}
    assert found == {"mask": "cpu", "layer.1": "cuda:1", "layer.10": "cuda:0", "head": "meta"}
    assert_same(loaded | {"head": tensors["head"]}, tensors)


def test_device_map_across_cpu_and_gpu(model_file, tensors, cuda):
    loaded = tensorlift.load(model_file, device={"": cuda, "embedding": "cpu"})
    assert loaded["embedding"].is_cpu
    assert_same(loaded, tensors)


def test_device_map_with_a_gap(model_file):
    with pytest.raises(tensorlift.MismatchError, match="no place for 'step', 'embedding'"):
        tensorlift.load(model_file, device={"layer": "cpu"})
    with pytest.raises(ValueError, match="'layer' on \"disk\""):
        tensorlift.load(model_file, device={"": "cpu", "layer": "disk"})
