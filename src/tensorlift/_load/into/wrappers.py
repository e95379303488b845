"""Names without the parts that `torch.compile` and DistributedDataParallel add to them."""

from collections import defaultdict
from collections.abc import Collection

WRAPPERS = frozenset(("_orig_mod", "module"))
# Unlike "module", these are never a name that a model chose.
_RESERVED = frozenset(("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"))


def prefix_of(child: str) -> str:
    """What a child adds to the names in `state_dict`, from which two wrappers take themselves."""
    return "" if child in ("_checkpoint_wrapped_module", "_fsdp_wrapped_module") else f"{child}."


class Unwrapped:
    """A target's names. A part of one is a wrapper's only where it has nothing beside it."""

    def __init__(self, names: Collection[str]) -> None:
        self.bare = {name: name for name in names}
        self._modules: set[str] = set()  # The bare paths that really end in "module".
        if suspects := [name for name in names if "module." in name or "_orig_mod." in name]:
            children = defaultdict(set)
            for parts in (name.split(".") for name in names):
                for depth, part in enumerate(parts):
                    children[tuple(parts[:depth])].add(part)
            for name in suspects:
                *path, last = name.split(".")
                kept = []
                for depth, part in enumerate(path):
                    if part not in WRAPPERS or len(children[tuple(path[:depth])]) > 1:
                        kept.append(part)
                        if part == "module":
                            self._modules.add(".".join(kept))
                self.bare[name] = ".".join([*kept, last])
        self.real = {bare: name for name, bare in self.bare.items()}

    def strip(self, name: str) -> str:
        """The bare form of any name, be it the target's or not."""
        if name in self.bare:
            return self.bare[name]
        *path, last = name.split(".")
        kept: list[str] = []
        for part in path:
            foreign = part == "module" and ".".join([*kept, part]) not in self._modules
            if part not in _RESERVED and not foreign:
                kept.append(part)
        return ".".join([*kept, last])
