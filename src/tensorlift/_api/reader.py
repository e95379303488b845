"""One file whose tensors are asked for a few at a time."""

import threading
from functools import cached_property
from typing import Any

from tensorlift._api.devices import PLACING_ERRORS, cannot_place, device_for
from tensorlift._api.loader import Loader, Request
from tensorlift._frameworks import Device, Tensor
from tensorlift._plan.walk import Walk
from tensorlift._pump import IO, Failure, Stop
from tensorlift._storage.failures import explain
from tensorlift._storage.shards import Shard


class TensorReader:
    """Touches neither the framework nor the data before the first read."""

    def __init__(self, shard: Shard, framework: str, device: object, *, lazy: bool) -> None:
        """`lazy` gives torch tensors that are views of one private mapping of the file."""
        self.header = shard.header
        self._shard = shard
        self._framework = framework
        self._device_name = device
        self._lazy = lazy
        self._mapping: Any = None
        self._mapping_lock = threading.Lock()

    def read(self, names: list[str]) -> dict[str, Tensor]:
        if self._lazy:
            return self._views(names)
        return self._loader.load([Request.of(self._shard, names)])[0]

    def read_one(self, name: str) -> Tensor:
        if self._lazy:
            return self._views([name])[name]
        then = self._walk.step(name) if self._device.kind == "cuda" else None
        return self._loader.load_one(self._shard, name, self.header.entries[name], then)

    @cached_property
    def _walk(self) -> Walk:
        return Walk(self.header.entries)

    @cached_property
    def _device(self) -> Device:
        return device_for(self._shard.source.name, self._framework, self._device_name)

    @cached_property
    def _loader(self) -> Loader:
        return Loader([(self._shard, self._shard.source.size)], self._device, IO())

    def _views(self, names: list[str]) -> dict[str, Tensor]:
        from tensorlift._frameworks.torch import view_of_mapping

        mapping, entries = self._mapped(), self.header.entries
        views = {}
        for name in names:
            try:
                views[name] = view_of_mapping(mapping, self.header.data_start, entries[name])
            except PLACING_ERRORS as error:
                raise cannot_place(self._shard.source.name, name, self._device, error) from error
        return views

    def _mapped(self) -> Any:
        source = self._shard.source
        # A view of a file that has shrunk would kill the process when it is touched.
        source.check_unchanged()
        with self._mapping_lock:
            if self._mapping is None:
                try:
                    self._mapping = source.file.map_privately()
                except Failure as failure:
                    raise explain(Stop(*failure.args), source.name, "load", "its tensors") from None
            return self._mapping
