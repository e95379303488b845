"""`Home`: the one piece of memory that holds a weight's values, and who else can reach it.

torch does not report every write. One through `data`, NumPy or an extension's kernel leaves no
trace. So nothing here counts writes. The memory is lent through a storage of its own, the lease,
which every view, array and DLPack capsule keeps alive. While the lease lives, anyone may write.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack
from torch.utils.weak import WeakIdKeyDictionary

_old_memory: Any = WeakIdKeyDictionary()  # By the tensor that has left it.


class _Lease(StorageWeakRef):
    def __init__(self, storage: torch.UntypedStorage, owner: torch.Tensor) -> None:
        """The storage alone keeps `owner`. Older torch reports no end of a storage itself."""
        super().__init__(storage)  # type: ignore[no-untyped-call]
        self.at_end: list[Callable[[], None]] = []
        weakref.finalize(owner, _call_each, self.at_end).atexit = False


def _call_each(callbacks: list[Callable[[], None]]) -> None:
    while callbacks:
        callbacks.pop()()


class Home:
    """The tensors that it hands out are followers, which it takes along when it moves.

    It never sees the views that others make of those. They cannot follow, so a weight stays where
    it is while `is_held`.
    """

    def __init__(self, memory: torch.Tensor) -> None:
        """`memory` is flat bytes."""
        self._memory = memory
        self._followers: Any = WeakIdKeyDictionary()
        self._lease: _Lease | None = None
        self._kept: torch.UntypedStorage | None = None  # The lease, until `is_lent` is next asked.

    @property
    def memory(self) -> torch.Tensor:
        kept = self._kept
        if kept is not None and kept.data_ptr() != self._memory.data_ptr():
            # `share_memory_` has moved the lease. Other processes may now write, so it never ends.
            with plain_mode():
                self._memory = tensor_over(kept)
        return self._memory

    def lend(self, layout: torch.Tensor) -> torch.Tensor:
        """A follower with that dtype, shape, strides and offset."""
        if (lease := self._live_lease()) is None:
            lease = self._new_lease()
        with plain_mode():
            return self.follow(tensor_over(lease, layout))

    def follow(self, tensor: torch.Tensor) -> torch.Tensor:
        self._followers[tensor] = None
        return tensor

    def unfollow(self, tensor: torch.Tensor) -> None:
        self._followers.pop(tensor, None)

    @property
    def is_lent(self) -> bool:
        """Whether anyone else can reach the memory."""
        if self._lease is None:
            return False
        if self._kept is not None and self.memory is not None:
            self._kept = None
            self._kept = self._live_lease()
        if storage_of(self._lease) is None:
            self._lease = None
        return self._lease is not None

    @property
    def is_held(self) -> bool:
        """Whether anything but a follower can reach the memory."""
        if not self.is_lent:
            return False
        if any(map(references_to, self._true_followers())):
            return True
        # The followers step aside for a moment, which shows whether they were alone.
        old = self._lease
        self.move(self.memory)
        if (held := storage_of(old)) is None:
            return False
        followers = self._take_followers()
        self._lease, self._kept = old, held
        self._lead(followers, held)
        return True

    def move(self, memory: torch.Tensor) -> None:
        """The new memory must hold the same values."""
        followers = self._take_followers()
        self._memory = memory
        if followers:
            self._lead(followers, self._new_lease())

    def when_returned(self, callback: Callable[[], None]) -> None:
        """Calls it once, from whichever thread lets go of the lease last."""
        lease, home = self._lease, weakref.ref(self)

        def returned() -> None:
            if (it := home()) and it._lease is lease:
                it._lease = None  # torch is still freeing it, and would call it alive.
                callback()

        if lease is not None:
            lease.at_end.append(returned)
        self._kept = None

    def abandon(self, memory: torch.Tensor) -> None:
        """Moves even while it is held. A write into what stays behind then raises."""
        old = self._lease
        for follower in self._true_followers():
            keep_address(follower, follower.untyped_storage())
        self.move(memory)
        if (held := storage_of(old)) is not None:
            forbid_writes(held)

    def _live_lease(self) -> torch.UntypedStorage | None:
        return storage_of(self._lease)

    def _new_lease(self) -> torch.UntypedStorage:
        with plain_mode():
            owner = self._memory.detach()
            self._kept = lease = bounded(owner).untyped_storage()
        self._lease = _Lease(lease, owner)
        return lease

    def _take_followers(self) -> list[torch.Tensor]:
        """Ends the lease."""
        followers, self._lease, self._kept = self._true_followers(), None, None
        return followers

    def _true_followers(self) -> list[torch.Tensor]:
        """One whose owner has pointed it elsewhere follows no longer."""
        if (lease := self._lease) is None:
            return []
        return [it for it in list(self._followers) if lies_in(it, lease) and not has_outgrown(it)]

    def _lead(self, followers: list[torch.Tensor], lease: torch.UntypedStorage) -> None:
        for follower in followers:
            repoint(follower, lease, follower)


@contextmanager
def plain_mode() -> Iterator[None]:
    """Tensors that are made in it can be used in any mode, and count their writes."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def bounded(memory: torch.Tensor) -> torch.Tensor:
    """The same bytes in a storage that has no others, and that nothing can resize or free."""
    return from_dlpack(torch._C._to_dlpack(memory))


def weak_storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def storage_of(reference: StorageWeakRef | None) -> torch.UntypedStorage | None:
    return torch.UntypedStorage._new_with_weak_ptr(reference.cdata) if reference else None


def lies_in(tensor: torch.Tensor, storage: StorageWeakRef) -> bool:
    return bool(torch._C._storage_id(tensor) == storage.cdata)  # type: ignore[attr-defined]


def has_outgrown(tensor: torch.Tensor) -> bool:
    """Whether it ends past its storage, as it does after a resize that torch has refused."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    end = tensor.storage_offset() + 1 + sum((size - 1) * step for size, step in steps)
    return bool(tensor.numel()) and end * tensor.itemsize > tensor.untyped_storage().nbytes()


def references_to(tensor: torch.Tensor) -> int:
    """How many views, graphs and DLPack capsules hold this very tensor."""
    return int(tensor._use_count()) - 1  # type: ignore[attr-defined]


def keep_address(tensor: torch.Tensor, old: torch.UntypedStorage) -> None:
    """Keeps a moved tensor's old memory alive, if a DLPack capsule may still use its address."""
    if references_to(tensor):
        _old_memory.setdefault(tensor, []).append(old)


def tensor_over(storage: torch.UntypedStorage, layout: torch.Tensor | None = None) -> torch.Tensor:
    """Flat bytes by default. Unlike a view, it is an inference tensor only if made in that mode."""
    if layout is None:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    tensor = torch.empty(0, dtype=layout.dtype, device=storage.device)
    return tensor.set_(storage, layout.storage_offset(), layout.shape, layout.stride())


def layout_of(tensor: torch.Tensor) -> object:
    """Equal for two tensors that read the same bytes alike."""
    return tensor.dtype, tensor.shape, tensor.stride()


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a subclass of `Parameter`, without its ways."""
    with torch._C.DisableTorchFunction():
        return torch.Tensor.detach(tensor)


def repoint(tensor: torch.Tensor, storage: torch.UntypedStorage, layout: torch.Tensor) -> None:
    """Gives a tensor other memory. It stays the same object, so ties and references hold."""
    with torch._C.DisableTorchFunction(), torch.inference_mode(tensor.is_inference()):
        torch.Tensor.data.__set__(tensor, tensor_over(storage, layout))  # type: ignore[attr-defined]


def forbid_writes(storage: torch.UntypedStorage) -> None:
    """torch then raises for a write through any tensor that lies in it."""
    torch._C._set_throw_on_mutable_data_ptr(tensor_over(storage))
