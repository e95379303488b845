"""What a `safe_open` and its slices share."""

from functools import cached_property
from typing import Any

from tensorlift._frameworks import Device, Tensor, device_for
from tensorlift._load.reader import TensorReader
from tensorlift._storage.tree import Shard


class OpenFile:
    """An open file, and where its tensors go. The file closes with the last reference to this."""

    def __init__(self, shard: Shard, framework: str, device: Any, backend: str) -> None:
        self.reader = TensorReader(shard)
        self.entries = shard.header.entries
        self.framework = framework
        self.device_name = device
        mappable = not shard.source.remote
        self.lazy = mappable and (framework, device, backend) == ("torch", "cpu", "mmap")

    @property
    def device(self) -> Device:
        # JAX's default device can change between two reads.
        return self._open_device() if self.framework == "jax" else self._fixed_device

    def tensor(self, name: str) -> Tensor:
        if self.lazy:
            return self.reader.views([name], self.device)[name]
        return self.reader.read(name, self.device)

    def tensors(self) -> dict[str, Tensor]:
        if self.lazy:
            return self.reader.views(list(self.entries), self.device)
        return self.reader.read_all(self.device)

    def check_lazy_tensors(self) -> None:
        """Checks them against their checksums. All other tensors are checked as they are read."""
        if self.lazy and self.reader.header.checksums:
            self.reader.check_all(self.device)

    @cached_property
    def _fixed_device(self) -> Device:
        return self._open_device()

    def _open_device(self) -> Device:
        return device_for(self.reader.name, self.framework, self.device_name)
