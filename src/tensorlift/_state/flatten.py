"""From a state to its named tensors and its tree as JSON. Whatever would not return is refused."""

import base64
import enum
import math
import pathlib
import struct
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from tensorlift._format.entries import METADATA_KEY
from tensorlift._frameworks import UnsupportedError, declare, is_instance
from tensorlift._save.plan import SaveCast, copy_metadata
from tensorlift._state.format import (
    DICTS,
    EXACT_IN_JSON,
    FACTORIES,
    MAX_DEPTH,
    MAX_TREE_BYTES,
    MAX_VALUES,
    PURE_PATHS,
    STATE_KEY,
    VERSION,
    KeyPath,
    Node,
    Rank,
    dotted,
    spelled,
)
from tensorlift._state.random_state import RandomState
from tensorlift._text import printable

_TAGS = {kind: tag for tag, kind in DICTS.items()}
_PLAIN = (bool, int, float, bytes, dict, list, tuple)
_TOO_LARGE = "Put long lists of numbers, and long bytes, into tensors or arrays"


def metadata_with(tree: Node, metadata: Mapping[str, str] | None, location: str) -> dict[str, str]:
    text = msgspec.json.encode({"version": VERSION, "tree": tree})
    if len(text) > MAX_TREE_BYTES:
        raise ValueError(
            f"{printable(location)}: cannot save the state: without its tensors it takes "
            f"{len(text):,} bytes, and the limit is {MAX_TREE_BYTES:,}. {_TOO_LARGE}."
        )
    return {**(copy_metadata(metadata, location) or {}), STATE_KEY: text.decode()}


def cast_of(dtype: object, weights: Collection[str], location: str) -> SaveCast:
    """Only weights are cast. In bfloat16, an optimizer could not count its steps past 256."""
    if dtype is not None and not weights:
        raise ValueError(
            f"{printable(location)}: dtype= casts the weights of a state, and this one has none. "
            "They are the tensors of a module or of its state_dict(), and parameters."
        )
    return SaveCast.of(dtype)._replace(among=weights)


class Flattened:
    def __init__(self, state: Any, location: str, rank: Rank | None = None) -> None:
        """With a rank, each dict of an object's state is marked as "whole", for the merging."""
        self._location, self._rank = location, rank
        self._within_objects = 0
        self._optimizers: list[tuple[Any, Node]] = []
        self._generators: dict[int, tuple[Any, Any]] = {}  # By id: each with its state.
        self._places: list[tuple[str, Any]] = []  # Of the tensors that may be parameters.
        self.modules: list[Any] = []
        self._values = self._characters = 0
        self._repeats: dict[str, int] = {}
        self.tensors: dict[str, Any] = {}
        self.weights: set[str] = set()  # The names of parameters, and of modules' tensors.
        self.tree = self._node(state, ())
        if self._optimizers:
            from tensorlift._state.parameters import record_parameters

            record_parameters(self._optimizers, self._places)

    def _node(self, value: Any, path: KeyPath, depth: int = 0) -> Node:
        if depth > MAX_DEPTH:
            raise self._refusal(path, f"it is over {MAX_DEPTH} levels deep, or contains itself")
        self._values += 1
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            if abs(value) < EXACT_IN_JSON:
                return value
            self._count(value.bit_length() // 4, path)
            return {"int": f"{value:x}"}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if kind is str:
            return self._text(value, path)
        if kind is bytes:
            self._count(len(value), path)
            return {"bytes": base64.b64encode(value).decode()}
        if kind in (list, tuple):
            self._check_room(len(value), path)
            items = [self._node(it, (*path, at), depth + 1) for at, it in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind in _TAGS:
            return self._dict(value, path, depth + 1)
        if isinstance(value, str):
            text = self._text(str.__str__(value), path)
            return {"member": text, "of": kind.__name__} if isinstance(value, enum.Enum) else text
        if kind is range:
            return {"range": self._node([value.start, value.stop, value.step], path, depth)}
        if isinstance(value, pathlib.PurePath) and kind.__module__.startswith("pathlib"):
            pure = next((name for name, it in PURE_PATHS.items() if it is kind), None)
            return {"path": self._text(value.as_posix(), path)} | ({"pure": pure} if pure else {})
        try:
            if (leaf := self._leaf_of_a_framework(value, path, depth)) is not None:
                return leaf
        except UnsupportedError as error:
            raise self._refusal(path, str(error)) from None
        if self._rank and isinstance(value, RandomState):
            own = self._object(value, (*path, f"rank{self._rank.number}"), depth + 2)
            return {"ranks": [[self._rank.number, own]], "world": self._rank.world}
        if callable(getattr(value, "state_dict", None)) and not isinstance(value, type):
            return self._object(value, path, depth + 1)
        plain = next((it.__name__ for it in _PLAIN if isinstance(value, it)), None)
        advice = f"a plain {plain}" if plain else "numbers, strings, lists, dicts or tensors"
        cause = f"its type, {printable(kind.__name__)}, cannot be stored. Turn it into {advice}"
        raise self._refusal(path, cause, TypeError)

    def _object(self, value: Any, path: KeyPath, depth: int) -> Node:
        places = len(self._places)
        self._within_objects += 1
        node = self._node(value.state_dict(), path, depth)
        self._within_objects -= 1
        if is_instance(value, "torch", "nn.Module"):
            self.modules.append(value)
            for tag in DICTS.keys() & node if isinstance(node, dict) else ():
                self._note_weights(node[tag])
        elif is_instance(value, "torch", "optim.Optimizer") and isinstance(node, dict):
            self._optimizers.append((value, node))
            del self._places[places:]
        return node

    def _dict(self, value: Any, path: KeyPath, depth: int) -> Node:
        self._check_room(2 * len(value), path)
        pairs = []
        for key, item in value.items():
            if not _is_key(key):
                cause = f"one of its keys has the type {printable(type(key).__name__)}"
                raise self._refusal(path, cause, TypeError)
            pairs.append(
                [self._node(_plain_key(key), path, depth), self._node(item, (*path, key), depth)]
            )
        node: dict[str, Node] = {_TAGS[type(value)]: pairs}
        # A module's `load_state_dict` reads the versions of its parts from here.
        if "ordered_dict" in node and hasattr(value, "_metadata"):
            node["metadata"] = self._node(value._metadata, (*path, "_metadata"), depth)
            self._note_weights(pairs)
        if "default_dict" in node and (factory := value.default_factory) is not None:
            node["factory"] = getattr(factory, "__name__", "")
            if FACTORIES.get(node["factory"]) is not factory:
                cause = f"a defaultdict's factory must be one of {', '.join(FACTORIES)}"
                raise self._refusal(path, f"{cause}. Turn it into a plain dict", TypeError)
        if self._rank and self._within_objects:
            node["whole"] = True
        return node

    def _note_weights(self, pairs: list[Node]) -> None:
        leaves = (it for _, it in pairs if isinstance(it, dict))
        self.weights.update(it["tensor"] for it in leaves if "tensor" in it)

    def _tensor(self, value: Any, path: KeyPath, depth: int) -> Node:
        from tensorlift._state import tensors

        def each(parts: Mapping[str, Any], path: KeyPath) -> list[Node]:
            return [self._node(it, (*path, name), depth + 1) for name, it in parts.items()]

        def subclass(value: Any, path: KeyPath) -> Node:
            parts, text = tensors.parts_of(value), tensors.describe_subclass(value)
            pairs = [list(it) for it in zip(parts, each(parts, path), strict=True)]
            return {"subclass": self._text(text, path), "parts": pairs}

        self._places.append((dotted(path), value))
        if tensors.is_subclass(value):
            return subclass(value, path)
        if self._rank and tensors.is_subclass(local := tensors.local_tensor(value)):
            # Nothing says how its inner tensors would join, so each rank keeps its own.
            own = subclass(local, (*path, f"rank{self._rank.number}"))
            return {"ranks": [[self._rank.number, own]], "world": self._rank.world}
        if sparse := tensors.sparse_parts(value):
            node = {"sparse": sparse[0], "shape": list(value.shape), "parts": each(sparse[1], path)}
            return node | ({"coalesced": value.is_coalesced()} if value.is_sparse else {})
        tensors.check_can_save(value)
        name = self._name(value, path)
        if is_instance(value, "torch", "nn.Parameter"):
            self.weights.add(name)
        return {"tensor": name, "device": tensors.local_device(value).name}

    def _leaf_of_a_framework(self, value: Any, path: KeyPath, depth: int) -> Node:
        if is_instance(value, "torch", "Tensor"):
            return self._tensor(value, path, depth)
        if is_instance(value, "torch", "Generator"):
            # One in two places is then a tie.
            _, state = self._generators.setdefault(id(value), (value, value.get_state()))
            return {"generator": self._tensor(state, path, depth), "device": str(value.device)}
        if is_instance(value, "torch", "dtype"):
            return {"torch.dtype": str(value).removeprefix("torch.")}
        if is_instance(value, "torch", "device"):
            return {"torch.device": str(value)}
        if is_instance(value, "torch", "Size"):
            return {"torch.Size": list(value)}
        if is_instance(value, "numpy", "ndarray", "generic"):
            spec, _ = declare(value.dtype, value.shape)
            if is_instance(value, "numpy", "generic"):
                return {"scalar": value.tobytes().hex(), "dtype": spec.dtype}
            return {"array": self._name(value, path)}
        return None

    def _name(self, tensor: Any, path: KeyPath) -> str:
        name = wanted = dotted(path)
        # The keys 1 and "1" give one name, and so do "a.b" and "b" within "a".
        while name in self.tensors or name == METADATA_KEY:
            self._repeats[wanted] = self._repeats.get(wanted, 1) + 1
            name = f"{wanted}~{self._repeats[wanted]}"
        self.tensors[self._text(name, path)] = tensor
        return name

    def _text(self, text: str, path: KeyPath) -> str:
        self._count(len(text), path)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self._refusal(path, "it holds a string that is not Unicode") from None
        return text

    def _count(self, characters: int, path: KeyPath) -> None:
        self._characters += characters
        if self._characters > MAX_TREE_BYTES:
            cause = f"without its tensors, a state may take {MAX_TREE_BYTES:,} bytes"
            raise self._refusal(path, f"{cause}. {_TOO_LARGE}")

    def _check_room(self, values: int, path: KeyPath) -> None:
        if self._values + values > MAX_VALUES:
            raise self._refusal(path, f"a state may have {MAX_VALUES:,} values. {_TOO_LARGE}")

    def _refusal(self, path: KeyPath, cause: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"{printable(self._location)}: cannot save {spelled(path)}: {cause}.")


def _plain_key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    return str.__str__(key) if isinstance(key, str) else key


def _is_key(key: object) -> bool:
    """A tensor or an object would come back as something that no longer finds its item."""
    if type(key) is tuple:
        return all(map(_is_key, key))
    return not (is_instance(key, "torch", "Tensor", "Generator") or hasattr(key, "state_dict"))
