"""Reading single tensors into host memory, for hooks, conversions and the comparing of ties."""

from collections.abc import Iterator

from tensorlift._format.dtypes import CODES
from tensorlift._frameworks import Tensor, open_device
from tensorlift._load.plan import Planner
from tensorlift._load.request import Request, selected_region
from tensorlift._load.run import LoadRun
from tensorlift._plan.boxes import Box, index_of
from tensorlift._plan.regions import Region


class StoredTensors:
    def __init__(self, request: Request, planner: Planner, verify: bool | None) -> None:
        self.request, self._planner, self._verify = request, planner, verify
        self.bytes_read = 0

    def region(self, name: str, framework: str = "torch") -> Region:
        """What `select` takes of it."""
        shard, host = self.request.shards.holding[name], open_device(framework, "cpu")
        return selected_region(shard, name, host, self.request.indices[name])

    def recorded_ties(self) -> Iterator[tuple[str, str]]:
        """Each name that a save left out, with the selected tensor that it was tied to."""
        shards, selected = self.request.shards, self.request.indices
        for shard in shards.files:
            for dropped, kept in (shard.header.metadata or {}).items():
                if kept in selected and dropped not in shards.holding:
                    yield dropped, kept

    def read(
        self, name: str, dtype: str | None = None, box: Box | None = None, framework: str = "torch"
    ) -> Tensor:
        """Reads into host memory. A box is not verified, which would read the whole tensor."""
        shard, host = self.request.shards.holding[name], open_device(framework, "cpu")
        index = self.request.indices[name] if box is None else index_of(box)
        code = CODES.get(dtype or "")
        cast = None if code == shard.header.entries[name].dtype else code
        region = selected_region(shard, name, host, index)
        read = self._planner.read(shard, name, host, region, cast=cast)
        self.bytes_read += read.nbytes
        plan = self._planner.plan([read], verify=self._verify and box is None)
        return LoadRun(plan).take_all()[0]
