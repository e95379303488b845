"""`DeferredFiles`: the large files of a checkpoint, which share one snapshot."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorlift._compat import torch_saving
from tensorlift._encodings.supply import Supply
from tensorlift._format.layout import Layout
from tensorlift._frameworks import Outgoing
from tensorlift._pump import IO
from tensorlift._save.api import run_save
from tensorlift._save.background import work_in_background
from tensorlift._save.outcome import Outcome
from tensorlift._save.plan import SavePlan, borrow_tensor, check_names, copy_metadata, find_ties
from tensorlift._save.supply import OwnTensors
from tensorlift._state.flatten import Flattened, metadata_with
from tensorlift._storage.local.sink import LocalDestination


class DeferredFiles:
    """It holds the caller's own tensors, which must not change until they are written or copied."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._plans: dict[Path, SavePlan] = {}
        self._tensors: dict[str, Outgoing] = {}  # By file and name.

    def add_weights(self, path: Path, tensors: Any, metadata: Mapping[str, str] | None) -> None:
        """The file that safetensors would write."""
        held = torch_saving.outgoing(tensors)
        check_names(held, str(path))
        specs = {name: it.spec for name, it in held.items()}
        self._add(path, held, Layout(specs, copy_metadata(metadata, str(path)), checksums=False))

    def add_state(self, path: Path, state: Any) -> None:
        """The file that `save_state` would write."""
        flat = Flattened(state, name := str(path))
        held = {key: borrow_tensor(key, it, name) for key, it in flat.tensors.items()}
        metadata = metadata_with(flat.tree, None, name)
        ties = find_ties(held, (), metadata)
        held = {key: it for key, it in held.items() if key not in ties}
        specs = {key: it.spec for key, it in held.items()}
        self._add(path, held, Layout(specs, metadata | ties, True, 1, sorted(ties)))

    def write(self) -> None:
        self._write(OwnTensors(self._tensors, IO(), self._location))
        self._tensors = {}

    def write_in_background(self, then: Callable[[Callable[[], None]], None]) -> Outcome:
        """Takes the snapshot. A thread then gives `then` the function that writes it.

        Raises MemoryError, with nothing changed, where the snapshot does not fit.
        """
        supply = OwnTensors(self._tensors, IO(), self._location)
        outcome = work_in_background(supply, lambda copy: then(lambda: self._write(copy)))
        self._tensors = {}
        return outcome

    def _add(self, path: Path, held: Mapping[str, Outgoing], layout: Layout) -> None:
        self._plans[path] = SavePlan(LocalDestination(str(path), None), [layout], durable=True)
        self._tensors |= {f"{path}:{name}": it for name, it in held.items()}

    def _write(self, supply: Supply) -> None:
        plans, self._plans = self._plans, {}
        for path, plan in plans.items():
            held = {name: supply.held[f"{path}:{name}"] for name in plan.layouts[0].entries}
            run_save(plan, OwnTensors(held, supply.io, str(path)))
