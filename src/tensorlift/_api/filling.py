"""Writing a checkpoint's tensors into a target's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorlift._api.loader import Loader, Routes
from tensorlift._api.loading import Loading
from tensorlift._api.matching import Pair
from tensorlift._api.peers import Exchange
from tensorlift._api.progress import Reporter
from tensorlift._api.reads import Into, Read
from tensorlift._api.selection import DeviceMap
from tensorlift._api.target import Target
from tensorlift._api.verifier import Verifier
from tensorlift._format.dtypes import CODES
from tensorlift._frameworks import Tensor
from tensorlift._storage.shards import Shard
from tensorlift._text import listed


class Filling:
    def __init__(
        self,
        pairs: Sequence[Pair],
        shard_of: Mapping[str, Shard],
        position: Callable[[str], object],
        devices: DeviceMap,
        routes: Routes,
    ) -> None:
        """`position` sorts stored names into the order of the data."""
        self._names = {pair.names[0]: pair.names for pair in pairs}
        devices.check_covers(p.names[0] for p in pairs if p.destination.device.kind == "meta")
        self._waves = [
            [_read(pair, shard_of[pair.stored], devices, routes) for pair in wave]
            for wave in (sorted(w, key=lambda p: (position(p.stored),)) for w in _waves(pairs))
        ]
        self.reads = sorted(
            (read for wave in self._waves for read in wave), key=lambda it: (position(it.name),)
        )

    @property
    def at_once(self) -> bool:
        return len(self._waves) <= 1

    def run(self, target: Target, loader: Loader, verify: bool, report: Reporter) -> None:
        if verify and not self.at_once:
            Verifier(self.reads, loader)  # A checksum that is absent shows before the first write.
        filled: dict[str, Tensor] = {}
        done = 0

        def report_wave(nbytes: int) -> None:
            if report:
                report(done + nbytes)

        for wave in self._waves:
            loading = Loading(loader, wave, verify=verify, report=report and report_wave)
            with self._writing(target, wave, loading, filled):
                filled |= loading.take_all()
            done += sum(read.nbytes for read in wave)
        self._install(target, filled)

    def run_shared(self, target: Target, exchange: Exchange, report: Reporter) -> None:
        with self._writing(target, self.reads, exchange, {}):
            filled = exchange.run(report)
        self._install(target, filled)

    @contextmanager
    def _writing(
        self, target: Target, reads: list[Read], work: Loading | Exchange, filled: dict[str, Tensor]
    ) -> Iterator[None]:
        target.mark_changed(read.into.tensor for read in reads if read.into)
        try:
            yield
        except BaseException as error:
            filled.clear()
            damaged = [read.label for read in reads if read.label in work.unreliable]
            names = target.sharing_memory([n for label in damaged for n in self._names[label]])
            _tell_of_damage(error, names, any(read.into for read in self.reads))
            raise

    def _install(self, target: Target, filled: Mapping[str, Tensor]) -> None:
        created = (read.label for read in self.reads if not read.into)
        target.install({name: filled[label] for label in created for name in self._names[label]})


def _read(pair: Pair, shard: Shard, devices: DeviceMap, routes: Routes) -> Read:
    destination, label = pair.destination, pair.names[0]
    code = CODES.get(destination.dtype)
    stored, device = shard.header.entries[pair.stored].dtype, destination.device
    cast = None if code == stored else code
    if device.kind == "meta":
        read = routes.read(shard, pair.stored, devices[label], pair.region, cast)
    elif destination.packed and (code == stored or routes.recasts(device, stored, code)):
        into = Into(destination.tensor, destination.span.start)
        read = routes.read(shard, pair.stored, device, pair.region, cast, into)
    else:
        into = Into(destination.tensor, None)
        read = routes.read(shard, pair.stored, device, pair.region, into=into)
    read.label = label
    return read


def _waves(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Tensors that may share bytes are filled one after the other, in the target's order."""
    clusters: list[list[int]] = []
    reach = ("", 0)
    starts = [(pair.destination.device.name, pair.destination.span.start) for pair in pairs]
    for number in sorted(range(len(pairs)), key=starts.__getitem__):
        if starts[number] >= reach:
            clusters.append([])
        clusters[-1].append(number)
        reach = max(reach, (starts[number][0], pairs[number].destination.span.stop))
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
