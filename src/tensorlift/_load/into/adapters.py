"""Filling one adapter of a peft model from the file that peft has saved of it.

Such a file leaves the adapter's name out of its tensors' names, and lacks the base model. Most
methods store their tensors as they are, so those are read straight into place. Where peft computes
what it saves, as for a prompt, it is handed the tensors in host memory once they are known to fit.
"""

import re
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tensorlift._load.into.origins import ConvertedTensor, Origin
from tensorlift._load.into.stored import StoredTensors
from tensorlift._load.into.target import Target
from tensorlift._text import listed, printable, quoted

if TYPE_CHECKING:
    from tensorlift._load.into.torch.adapter import Adapter

_FOLDER_OF_ADAPTER = re.compile(r"(?:(?:.*[/\\])?([^/\\]+)[/\\]+)?adapter_model\b[^/\\]*")


class AdapterLoad:
    """Names of the target are its real ones."""

    def __init__(
        self, adapter: "Adapter", target: Target, stored: StoredTensors, given: Mapping[str, str]
    ) -> None:
        """`given` leads from a name after `rename` to that in the file."""
        from tensorlift._load.into.torch.adapter import short

        self._adapter, self._target, self._stored = adapter, target, stored
        self.sources: dict[str, Origin] = {}
        self.required: set[str] = set()  # No other name of the target counts as missing.
        self.missing: list[str] = []  # Saved names that are no tensors of the target.
        self.problems: list[str] = []
        self.finish: Callable[[], None] = lambda: None
        if adapter.is_merged:
            cause = "it is merged into the base model, which would not change. Unmerge it first"
            self.problems.append(f"The adapter {quoted(adapter.name)}: {cause}.")
        found: Mapping[str, Origin] = given
        if not adapter.is_computed and any(self._place(short(it)) is None for it in given):
            found = self._converted(given)
        known = {name: it for name, it in found.items() if self._is_known(short(name))}
        self.unexpected = [name for name in found if name not in known]
        if adapter.is_computed:
            self._leave_to_peft({name: given[name] for name in known})
            return
        self.required = set(filter(None, map(self._place, adapter.required)))
        # A copy of a module that is saved twice gets what peft would give it.
        for name in sorted(known, key=lambda name: short(name) in adapter.required):
            self.sources[str(self._place(short(name)))] = known[name]

    def _place(self, saved: str) -> str | None:
        names = self._target.names
        return names.real.get(names.strip(self._adapter.places.get(saved, "")))

    def _is_known(self, saved: str) -> bool:
        return saved in self._adapter.saved or self._place(saved) is not None

    def _converted(self, given: Mapping[str, str]) -> Mapping[str, Origin]:
        tensors = {name: self._stored.read(it) for name, it in given.items()}
        try:
            made = self._adapter.convert(tensors)
        except (RuntimeError, ValueError, KeyError) as error:
            self.problems.append(f"peft cannot convert it: {printable(str(error))}")
            return given

        def compute() -> Mapping[str, Any]:
            return made

        return {name: ConvertedTensor(tuple(it.shape), compute, name) for name, it in made.items()}

    def _leave_to_peft(self, given: Mapping[str, str]) -> None:
        from tensorlift._load.into.torch.adapter import short

        adapter, state = self._adapter, self._target.state
        tensors = {name: self._stored.read(it) for name, it in given.items()}
        for name, it in tensors.items():
            saved = short(name)
            own = adapter.saved[saved] if saved in adapter.saved else state[str(self._place(saved))]
            if own.is_meta:
                self.problems.append(f"{quoted(name)}: peft needs it whole, and with its memory.")
            elif own.shape != it.shape:
                self.problems.append(
                    f"{quoted(name)}: the checkpoint gives shape {list(it.shape)}, and the target "
                    f"has {list(own.shape)}."
                )
        self.missing = sorted(adapter.saved.keys() - map(short, tensors))
        self.finish = lambda: adapter.load(tensors)


def adapter_load(
    target: Target, stored: StoredTensors, given: Mapping[str, str]
) -> AdapterLoad | None:
    """None unless the target has adapters, and the file is that of one."""
    if target.module is None or "peft" not in sys.modules:
        return None
    from tensorlift._load.into.torch import adapter as peft

    if (model := peft.with_adapters(target.module)) is None:
        return None
    names = list(model.peft_config)
    by_peft = _FOLDER_OF_ADAPTER.fullmatch(stored.request.shards.files[0].source.name)
    if by_peft and by_peft[1] in names:  # peft gives each but "default" a folder of its name.
        names = [by_peft[1]]
    try:
        names = (len(names) > 1 and peft.active_adapters(model)) or names
        adapter = peft.Adapter(model, names[0])
    except Exception:
        if by_peft:
            raise
        return None  # That peft cannot save this model is no reason to refuse other files.
    # A base model's file has the names of `modules_to_save` too, and of the biases.
    own = {
        saved
        for saved in adapter.saved
        if saved != peft.short(place := adapter.required.get(saved, ""))
        and ".modules_to_save." not in place
    }
    if not by_peft and own.isdisjoint(map(peft.short, given)):
        return None
    load = AdapterLoad(adapter, target, stored, given)
    if len(names) > 1:
        load.problems.append(
            f"It may be for any of the adapters {listed(names)}. Choose one with set_adapter."
        )
    return load
