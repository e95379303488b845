"""The ranks of one call, which all succeed or all raise.

Each exchange of data follows one of status, and all exchanges of status have one form. So a rank
that fails between two such steps makes one more of those, and meets the others at whichever is
their next. A rank that is interrupted within a step finishes it first.
"""

import contextlib
import copy
import enum
import itertools
import json
import os
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NoReturn, TypeVar

import torch
import torch.distributed as dist

from tensorlift._distributed.gloo import BareGloo, run_on_gloo
from tensorlift._distributed.heartbeat import Heartbeat
from tensorlift._encodings.supply import Team
from tensorlift._os.signals import intercepting
from tensorlift._progress import Reporter
from tensorlift._text import printable
from tensorlift.errors import ChecksumError, SafetensorError, TransferError, _both

_NCCL_NAP_SECONDS = 50e-6

_Result = TypeVar("_Result")

_Phase = Literal["starting", "between steps", "in a step", "at the end", "leaving", "gone"]
# Starting and leaving, an interruption could leave the heartbeat's thread stuck or running.
_UNINTERRUPTED: tuple[_Phase, ...] = ("starting", "in a step", "leaving")

# Their next collective would meet an abandoned one, on which gloo aborts the process.
_out_of_step: weakref.WeakSet[Any] = weakref.WeakSet()
_background_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class RankError(TransferError):
    """Every rank knows already, so no more is exchanged."""


class _CalledOffError(Exception):
    """Another rank has failed, and is waiting to say why."""


class _Status(enum.IntEnum):
    WELL = 0
    CALLED_OFF = 1
    FAILED = 2


class Ranks(Team):
    def __init__(self, group: Any, activity: Literal["loading", "saving"]) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("call torch.distributed.init_process_group first")
        self._group: Any = group or dist.group.WORLD
        self._activity = activity
        self.rank, self.world = dist.get_rank(self._group), dist.get_world_size(self._group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")
        if self._group in _out_of_step:
            raise RankError(f"{activity}: a rank left an earlier call midway; make a new group")
        # Where the caller left the choice to torch, only the configuration names the backends.
        # Data then stays on the CPU if it can, since the ranks may not have chosen their GPUs.
        backends, named = dist.get_backend_config(self._group), dist.get_backend(self._group)
        self._has_gloo = "gloo" in backends
        self._on_gpu = "nccl" in (named if self._has_gloo else backends)
        self._store = dist.distributed_c10d._get_default_store()
        self._members = dist.get_process_group_ranks(self._group)  # By their global numbers.
        self._calls: Any = dist
        self._prepare_call()

    def for_background(self) -> "Ranks":
        """The same ranks, for a call on another thread while the program uses its own group.

        They meet in a gloo group of their own, which is kept for the next such call.
        """
        group = _background_groups.get(self._group)
        keys = self.gather(None if group and group not in _out_of_step else os.urandom(8).hex())
        if key := next(filter(None, keys), None):
            group = _background_groups[self._group] = self._connect(f"tensorlift/{key}")
        other = copy.copy(self)
        other._group, other._calls, other._has_gloo, other._on_gpu = group, BareGloo, True, False
        other._prepare_call()
        return other

    def _connect(self, key: str) -> Any:
        """A failure leaves the program's own group usable, so that it can still save on that."""
        # Alone at first, or the others would wait for a rank on which gloo cannot even start.
        BareGloo.connect(self._store, f"{key}/alone/{self.rank}", 0, 1)
        with self._step():
            self._exchange()
            try:
                return BareGloo.connect(self._store, key, self.rank, self.world)
            except TransferError as error:
                failure = error  # Raised within the step, it would count as leaving midway.
        raise failure

    def _prepare_call(self) -> None:
        self._heartbeat = Heartbeat(self._store, self._members[self.rank], self._members)
        self._buffers: dict[str, torch.Tensor] = {}
        self._place: _Phase = "between steps"
        self._interruptions: list[int] = []  # By id: their tracebacks would keep tensors alive.
        self._held: list[BaseException] = []  # An interruption, until its step is over.

    @property
    def device(self) -> torch.device:
        """Where data must be to travel."""
        return (
            torch.device("cuda", torch.cuda.current_device())
            if self._on_gpu
            else torch.device("cpu")
        )

    def together(self, work: Callable[[], _Result]) -> _Result:
        """Not a context manager, whose exit a signal can skip."""
        with contextlib.ExitStack() as handlers:
            try:
                try:
                    handlers.enter_context(intercepting(self._holds))
                    self._enter()
                    result = self._unmasking(work)
                    with self._step(last=True):
                        self._exchange()
                    return result
                except _CalledOffError:
                    self._wait_for_the_cause()
            except RankError:
                raise
            except BaseException as error:
                self._share(error)
                raise
            finally:
                # Set before any call, which is where Python would run a signal's handler.
                midway, self._place = self._place != "at the end", "leaving"
                try:
                    if midway:
                        _out_of_step.add(self._group)
                    self._heartbeat.close(midway)
                    self._buffers.clear()
                finally:
                    self._move_on("gone")

    def _unmasking(self, work: Callable[[], _Result]) -> _Result:
        """Interrupted at the wrong moment, a wait in `threading` raises an error of its own."""
        try:
            return work()
        except RuntimeError as error:
            if error.__context__ and id(error.__context__) in self._interruptions:
                raise error.__context__ from None
            raise

    def _enter(self) -> None:
        everyone = self.gather([os.urandom(8).hex(), self._activity])
        self._place = "starting"
        try:
            self._heartbeat.start(f"tensorlift/{everyone[0][0]}")
        finally:
            self._move_on("between steps")
        if any(theirs != self._activity for _, theirs in everyone):
            raise ValueError("some ranks load while others save; all must make the same call")

    def _wait_for_the_cause(self) -> NoReturn:
        while True:  # Until the rank that failed has finished its step, and says why.
            with contextlib.suppress(_CalledOffError), self._step():
                self._exchange(status=_Status.CALLED_OFF)

    def _share(self, error: BaseException) -> None:
        self._heartbeat.tell_of_failure()
        if self._place == "between steps" and len(self._interruptions) < 2:
            cause = f"{type(error).__name__}: {error}"[:4000].encode(errors="replace")
            with contextlib.suppress(RankError), self._step():
                self._exchange(cause, _Status.FAILED)
        if isinstance(error, Exception):
            _name_the_rank(error, self._members[self.rank])

    def gather(self, value: Any = None) -> list[Any]:
        """Each rank's value, sent as JSON. Raises where a rank has failed instead."""
        sent = b"" if value is None else zlib.compress(json.dumps(value).encode(), 1)
        with self._step():
            received = self._exchange(sent)
        return [json.loads(zlib.decompress(it)) if it else None for it in received]

    def watching(self, report: Reporter) -> Reporter:
        """A reporter that also ends a long read when another rank has failed."""

        def watch(done: int) -> None:
            if report:
                report(done)
            self.look_around()

        return watch

    def look_around(self) -> None:
        """Raises if another rank has failed."""
        if self._heartbeat.lost:
            with self._in_contact():
                self._raise_if_lost()
        if self._heartbeat.failed:
            raise _CalledOffError

    def _holds(self, interruption: BaseException) -> bool:
        """A second one is never held, so that a user can leave ranks that are stuck."""
        self._interruptions.append(id(interruption))
        if holding := len(self._interruptions) == 1 and self._place in _UNINTERRUPTED:
            self._held.append(interruption)
            self._heartbeat.tell_of_failure()
        return holding

    @contextlib.contextmanager
    def _step(self, last: bool = False) -> Iterator[None]:
        """One exchange of status, with its data. What interrupts it is raised at its end."""
        self._place = "in a step"
        try:
            yield
            self._place = "at the end" if last else "between steps"
        except (RankError, _CalledOffError) as error:
            self._place = "at the end" if isinstance(error, RankError) else "between steps"
            raise
        finally:
            if self._held:
                raise self._held.pop() from None

    def _move_on(self, place: _Phase) -> None:
        self._place = place
        if self._held:
            raise self._held.pop() from None

    def _run(self, start: Callable[..., Any], *tensors: torch.Tensor) -> None:
        if self._has_gloo and tensors[0].is_cpu:
            run_on_gloo(self._group, start, tensors, self._raise_if_lost)
        else:
            work = start(*tensors)
            # Waiting earlier would hold the caller's stream behind a collective that may never
            # end, and raise none of its errors.
            while not work.is_completed():
                self._raise_if_lost()
                time.sleep(_NCCL_NAP_SECONDS)
            work.wait()

    def _raise_if_lost(self) -> None:
        """In gloo's ring only a dead rank's neighbours notice, and they tell the others."""
        if self._heartbeat.lost:
            raise RuntimeError("another rank's connection broke")

    def swap(self, sending: Sequence[Sequence[torch.Tensor]], sizes: Sequence[int]) -> torch.Tensor:
        """Sends each rank some tensors. Returns all that came, valid until the next swap."""
        counts = [sum(tensor.nbytes for tensor in tensors) for tensors in sending]
        sent, received = self._buffer("sent", sum(counts)), self._buffer("received", sum(sizes))
        at = 0
        for tensor in itertools.chain(*sending):
            as_bytes = with_byte_axis(tensor)
            sent[at : (at := at + tensor.nbytes)].view(as_bytes.shape).copy_(as_bytes)

        def start(to: torch.Tensor, of: torch.Tensor) -> Any:
            return self._calls.all_to_all_single(to, of, [*sizes], counts, self._group, True)

        with self._step():
            self._exchange()
            with self._in_contact():
                self._run(start, received, sent)
        return received

    def _buffer(self, role: str, nbytes: int) -> torch.Tensor:
        """Kept between rounds: on the CPU, fresh pages cost more than the bytes' journey."""
        if role not in self._buffers or len(self._buffers[role]) < nbytes:
            self._buffers.pop(role, None)
            self._buffers[role] = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        return self._buffers[role][:nbytes]

    def _exchange(self, content: bytes = b"", status: _Status = _Status.WELL) -> list[bytes]:
        with self._in_contact():
            states = self._all_gather(torch.tensor([status, len(content)], device="cpu")).tolist()
            contents = [b""] * self.world
            if longest := max(length for _, length in states):
                padded = torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8)
                rows = zip(self._all_gather(padded).numpy(), states, strict=True)
                contents = [row[:length].tobytes() for row, (_, length) in rows]
        statuses = [theirs for theirs, _ in states]
        if _Status.FAILED in statuses:
            rank = statuses.index(_Status.FAILED)
            cause = printable(contents[rank].decode(errors="replace"))
            # Whichever rank has read the damaged bytes, all must turn to another checkpoint.
            is_damage = cause.startswith(f"{ChecksumError.__name__}:")
            kind = _both(RankError, ChecksumError) if is_damage else RankError
            raise kind(f"rank {self._members[rank]} failed: {cause}")
        if _Status.CALLED_OFF in statuses:
            raise _CalledOffError
        return contents

    def _all_gather(self, own: torch.Tensor) -> torch.Tensor:
        own = own.to("cpu" if self._has_gloo else self.device)
        everyone = own.new_empty(self.world, len(own))
        all_gather = self._calls.all_gather
        self._run(lambda of, *to: all_gather(list(to), of, self._group, True), own, *everyone)
        return everyone.cpu()

    @contextlib.contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            _out_of_step.add(self._group)
            kind: type = type(error)
            cause = f"lost contact with {self._heartbeat.name_the_lost()}: {error}"
            raise _both(RankError, kind)(f"{self._activity}: {cause}") from error


def with_byte_axis(tensor: torch.Tensor) -> torch.Tensor:
    """A view of any strides with one more dimension. gloo refuses several dtypes."""
    return (
        tensor.unsqueeze(-1).as_strided((*tensor.shape, 1), (*tensor.stride(), 1)).view(torch.uint8)
    )


def _name_the_rank(error: Exception, rank: int) -> None:
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"rank {rank} failed: {error.strerror}"
    elif isinstance(error, SafetensorError | ValueError | TypeError | RuntimeError) and error.args:
        error.args = (f"rank {rank} failed: {error.args[0]}", *error.args[1:])
    else:
        error.add_note(f"rank {rank} failed")
