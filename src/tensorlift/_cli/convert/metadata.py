"""A result's metadata: the source's, which follows the edits or is dropped where it turns false."""

import json
import re
from collections.abc import Callable, Mapping

from tensorlift._cli.convert.edits import code_of, keys_matching
from tensorlift._cli.convert.inputs import Input
from tensorlift._cli.convert.names import Names
from tensorlift._format.checksums import OWN_PREFIX
from tensorlift._text import listed, printable, quoted

# Of kohya's trainers and of the ModelSpec. Keys such as ss_sd_model_hash are about other files.
_HASH_OF_DATA = re.compile(r"sshs_\w*hash|modelspec\.hash_\w+")
_PRECISION = re.compile(r"(modelspec\.)?((torch_)?dtype|precision)")
_QUANTISED_LAYERS = "_quantization_metadata"  # ComfyUI finds each layer's format in it.


class MetadataEdit:
    def __init__(self, source: Input, given: Mapping[str, str | None]) -> None:
        """`given` has the values of `--set`, and None for each glob of `--unset`."""
        self._source = source
        self._values = {key: value for key, value in given.items() if value is not None}
        keys = {key for of_one in source.metadata_of_files() for key in of_one}
        ties = source.ties()
        found = {it: keys_matching(it, keys, ties) for it in given if given[it] is None}
        self.matched = {glob for glob, matches in found.items() if matches}
        self.replaced = set(self._values).union(*found.values())  # The keys whose values go.
        self.notes: list[str] = []

    def apply(
        self, names: Names, dtype: str | None, keeps_the_data: Callable[[], bool]
    ) -> dict[str, str] | None:
        stale = self._stale_keys(dtype, keeps_the_data)
        if (metadata := self._source.metadata({*self.replaced, *stale})) is not None:
            stale += (it for it in metadata if self._is_of_a_tensor_left_out(it, names))
            metadata = self._following(metadata, names) if names.changed else metadata
        if stale:
            self.notes.append(
                f"dropped the metadata {listed(stale)}, which would no longer be true"
            )
        return (metadata or {}) | self._values if self._values else metadata

    def _stale_keys(self, dtype: str | None, keeps_the_data: Callable[[], bool]) -> list[str]:
        """The keys whose hash or dtype the conversion makes false."""
        items = [item for of_one in self._source.metadata_of_files() for item in of_one.items()]
        stale = {key for key, _ in items if _HASH_OF_DATA.fullmatch(key)}
        if stale and keeps_the_data():
            stale.clear()
        if dtype:
            stated = ((key, code_of(value)) for key, value in items if _PRECISION.fullmatch(key))
            stale.update(key for key, code in stated if code not in (None, dtype))
        return sorted(stale - self.replaced)

    def _is_of_a_tensor_left_out(self, key: str, names: Names) -> bool:
        return (key in self._source.specs or key in names.old_ties) and key not in names.new

    def _following(self, metadata: Mapping[str, str], names: Names) -> dict[str, str]:
        result = dict(names.ties)
        for key, value in metadata.items():
            if key in names.old_ties or self._is_of_a_tensor_left_out(key, names):
                continue
            if (new_key := names.new.get(key, key)) in result:
                raise ValueError(
                    f"{printable(self._source.name)}: --rename would give two entries of the "
                    f"metadata the key {quoted(new_key)}."
                )
            ours = key.startswith(OWN_PREFIX)
            result[new_key] = value if ours else self._value_following(key, value, names)
        return result

    def _value_following(self, key: str, value: str, names: Names) -> str:
        try:
            document = json.loads(value) if value.lstrip().startswith(("{", "[")) else None
        except (ValueError, RecursionError):
            return value
        if key == _QUANTISED_LAYERS and isinstance(document, dict):
            layers = document.get("layers")
            if isinstance(layers, dict) and (new := _layers_following(layers, names)) != layers:
                value = json.dumps(document := document | {"layers": new})
        if gone := names.gone_from(document):
            self.notes.append(
                f"the metadata {quoted(key)} is stale: it names {listed(gone)}, which the result "
                "lacks. --set or --unset changes it"
            )
        return value


def _layers_following(layers: Mapping[str, object], names: Names) -> dict[str, object]:
    """A layer whose tensors went separate ways keeps its name, and is then reported as stale."""
    return {
        (names.is_layer(layer) and names.layer_now(layer)) or layer: settings
        for layer, settings in layers.items()
        if not (names.is_layer(layer) and names.is_left_out(layer))
    }
