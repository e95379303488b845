"""Converting a training state. Its tree follows an edit, or the edit is refused.

The tree's format is in docs/training.md. A tensor may get another name, which changes no key of the
state, and an entry at the top may go as a whole. Anything else would resume as another run.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tensorlift._cli.convert.names import Names
from tensorlift._format.checksums import OWN_PREFIX
from tensorlift._format.state import STATE_KEY
from tensorlift._state.format import DICTS, VERSION, Node
from tensorlift._text import listed, printable, quoted

_REFERENCES = ("tensor", "array")


def without_state(metadata: Mapping[str, str]) -> dict[str, str]:
    """The metadata without the tree, and without our other keys, which depend on it."""
    return {key: value for key, value in metadata.items() if not key.startswith(OWN_PREFIX)}


class StateEdit:
    def __init__(self, location: str, text: str) -> None:
        self._location, self._text = location, text
        self.notes: list[str] = []

    def check_cast(self, cast: Collection[str]) -> None:
        if cast:
            cause = f"with {listed(cast)} cast, it would resume as another run"
            raise self._refusal(f"{cause}. --cast-all allows that")

    def apply(self, names: Names, ties_replaced: Collection[str]) -> str:
        """Returns the new tree."""
        if ties_replaced:
            raise self._refusal(f"it needs the metadata {listed(ties_replaced)}, for tied tensors")
        document = self._document()
        referenced = set(_names_in(document))
        if absent := sorted(referenced.difference(names.old)):
            raise self._refusal(f"the files that are being read lack its tensors {listed(absent)}")
        if not names.changed:
            return self._text
        # Only a tree in which every stored tensor is found is known well enough to edit.
        if not document or not referenced.union(names.old_ties).issuperset(names.old):
            raise self._refusal("its tree is damaged or unknown, and cannot follow an edit")
        self._drop_entries(document["tree"], names)
        if gone := [it for it in _names_in(document["tree"]) if it not in names.new]:
            raise self._refusal(
                f"it would not load without {listed(gone)}. Only all tensors of an entry at its "
                "top, such as the optimizer, can be left out"
            )
        for node, tag in _references(document["tree"]):
            node[tag] = names.new[node[tag]]
        if any(old != new for old, new in names.new.items()):
            self.notes.append("its tensors have new names, and load_state gives the same keys")
        return json.dumps(document, ensure_ascii=False, separators=(",", ":"))

    def _document(self) -> Any:
        with suppress(ValueError, RecursionError):
            match document := json.loads(self._text):
                case {"version": int(version), "tree": _} if version <= VERSION:
                    return document
        return None

    def _drop_entries(self, tree: Node, names: Names) -> None:
        for tag in DICTS.keys() & tree.keys() if isinstance(tree, dict) else ():
            entries, tree[tag] = tree[tag], []
            for entry in entries:
                if (own := set(_names_in(entry))) and names.new.keys().isdisjoint(own):
                    self.notes.append(f"left out the state's entry {quoted(str(entry[0]))}")
                else:
                    tree[tag].append(entry)

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{printable(self._location)}: it is a training state, and {cause}. To write plain "
            f"weights to another DST, add --unset {STATE_KEY}."
        )


def _names_in(tree: Node) -> Iterator[str]:
    return (node[tag] for node, tag in _references(tree))


def _references(tree: Node) -> Iterator[tuple[dict[str, str], str]]:
    """The nodes that name a tensor. A state's own dicts are lists of pairs, and so never match."""
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += reversed(node)
        elif isinstance(node, dict):
            yield from ((node, tag) for tag in _REFERENCES if isinstance(node.get(tag), str))
            pending += node.values()
