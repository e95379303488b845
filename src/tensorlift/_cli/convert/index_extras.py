"""The keys of a shard index that a save does not write, and that a conversion carries over."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tensorlift._cli.convert.find_pickles import TreeKey
from tensorlift._cli.convert.names import Names
from tensorlift._storage.repository import json_in
from tensorlift._text import quoted

_COUNT = "total_parameters"  # transformers writes it. Like `total_size`, it only sums up the rest.


def extras_of(index: TreeKey | None, names: Names) -> dict[str, Any]:
    document = json_in(*index) if index else {}
    if document.pop("weight_map", None) is None:  # It may be the map by itself.
        return {}
    if isinstance(metadata := document.pop("metadata", None), dict):
        metadata.pop("total_size", None)
        if len(names.new) < len(names.old):
            metadata.pop(_COUNT, None)
        document |= {"metadata": metadata} if metadata else {}
    return document


def why_dropped(extras: Mapping[str, Any], reason: str) -> Iterator[str]:
    keys = [key for key in extras if key != "metadata"]
    keys += (f"metadata.{key}" for key in extras.get("metadata", ()) if key != _COUNT)
    if keys:
        yield f"left out the keys {', '.join(map(quoted, keys))} of its index, since {reason}"


def index_with(extras: Mapping[str, Any], index: TreeKey) -> bytes:
    """The index that a save has just written, with the extras."""
    saved = json_in(*index)
    metadata = extras.get("metadata", {}) | saved["metadata"]
    document = {**extras, **saved, "metadata": metadata}
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()
