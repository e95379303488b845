"""Deltas: tensors as changes to those of a base. docs/delta-format.md fixes the format."""

from collections.abc import Mapping

from tensorlift._encodings.delta.codec import DeltaCodec
from tensorlift._encodings.delta.record import DELTA_KEY, Base, TensorDelta, read_record
from tensorlift._encodings.encoding import DerivedEntry, Encoding
from tensorlift._format.entries import Entry, Metadata


class DeltaEntry(DerivedEntry, frozen=True, gc=False):
    delta: TensorDelta
    base: Base

    @staticmethod
    def runs_on(gpu: int) -> bool:
        return DeltaCodec.runs_on(gpu)


class Deltas(Encoding):
    key = DELTA_KEY

    @staticmethod
    def read_record(
        metadata: Metadata, entries: Mapping[str, Entry]
    ) -> tuple[Metadata | None, dict[str, Entry]]:
        rest, (base, tensors) = read_record(metadata, entries)
        return rest or None, {
            name: DeltaEntry(it.dtype, it.shape, entries[name].data_offsets, it, base)
            for name, it in tensors.items()
        }
