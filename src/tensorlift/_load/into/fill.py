"""The reads that fill a target, and what a caller is told when they fail midway."""

from collections.abc import Mapping, Sequence

from tensorlift._format.dtypes import CODES
from tensorlift._load.into.match import Pair
from tensorlift._load.into.target import Target
from tensorlift._load.plan import Into, Planner, Read
from tensorlift._load.request import Request
from tensorlift._load.run import Run
from tensorlift._text import listed


def reads_into(pairs: Sequence[Pair], request: Request, planner: Planner) -> dict[Read, list[str]]:
    """Each read with its names in the target, wave after wave and in the order of the data."""
    request.devices.check_covers(it.names[0] for it in pairs if it.tensor.device.kind == "meta")
    return {
        _read(pair, number, request, planner): pair.names
        for number, wave in enumerate(_waves(pairs))
        for pair in sorted(wave, key=lambda pair: request.shards.position(pair.stored))
    }


def fill(target: Target, reads: Mapping[Read, list[str]], run: Run) -> None:
    target.mark_changed(read.into.tensor for read in reads if read.into)
    try:
        tensors = run.take_all()
    except BaseException as error:
        damaged = target.sharing_memory([name for read in run.unreliable for name in reads[read]])
        _tell_of_damage(error, damaged, any(read.into for read in reads))
        raise
    created = ((read, it) for read, it in zip(reads, tensors, strict=True) if not read.into)
    target.install({name: tensor for read, tensor in created for name in reads[read]})


def _read(pair: Pair, wave: int, request: Request, planner: Planner) -> Read:
    shard, device = request.shards.holding[pair.stored], pair.tensor.device
    stored, wanted = shard.header.entries[pair.stored].dtype, CODES.get(pair.tensor.dtype)
    cast = None if wanted == stored else wanted
    if device.kind == "meta":
        device, into = request.devices[pair.names[0]], None
    elif pair.tensor.contiguous and (
        wanted == stored or planner.casts_in_place(device, stored, wanted)
    ):
        into = Into(pair.tensor.value, pair.tensor.span.start, wave)
    else:
        cast, into = None, Into(pair.tensor.value, None, wave)  # The framework's copy casts.
    return planner.read(shard, pair.stored, device, pair.region, cast=cast, into=into)


def _waves(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Tensors that may share bytes are filled one after the other, in the target's order."""
    clusters: list[list[int]] = []
    reach = ("", 0)
    starts = [(pair.tensor.device.name, pair.tensor.span.start) for pair in pairs]
    for number in sorted(range(len(pairs)), key=starts.__getitem__):
        if starts[number] >= reach:
            clusters.append([])
        clusters[-1].append(number)
        reach = max(reach, (starts[number][0], pairs[number].tensor.span.stop))
    waves: list[list[Pair]] = [[] for _ in range(max(map(len, clusters), default=0))]
    for cluster in clusters:
        for wave, number in zip(waves, sorted(cluster), strict=False):
            wave.append(pairs[number])
    return waves


def _tell_of_damage(error: BaseException, names: list[str], in_place: bool) -> None:
    error.unreliable = names  # type: ignore[attr-defined]
    if not in_place:
        return
    text = "The target may be partly loaded, and each of its tensors is wholly old or wholly new."
    if names:
        text = (
            f"The target is partly loaded, and these tensors are now unreliable: {listed(names)}. "
            "The error's `unreliable` lists them all."
        )
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}. {text.removesuffix('.')}"
        error.args = (error.errno, error.strerror)
    elif isinstance(error, Exception) and [type(arg) for arg in error.args] == [str]:
        error.args = (f"{error.args[0]} {text}",)
    else:
        error.add_note(text)
