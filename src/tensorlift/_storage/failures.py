"""Wording the pump's failures."""

from typing import TYPE_CHECKING, Literal

from tensorlift._pump import Stop
from tensorlift._text import printable, quoted
from tensorlift.errors import TransferError, _system_error

if TYPE_CHECKING:
    from tensorlift._storage.shards import Shard


def explain_read(stop: Stop, shard: "Shard") -> BaseException:
    name = shard.header.name_at(stop.offset)
    part = "its tensors" if name is None else f"tensor {quoted(name)}"
    return explain(stop, shard.source.name, "load", part)


def explain(
    stop: Stop, file: str, verb: Literal["load", "save", "move"], part: str
) -> BaseException:
    """The error for a failure that came while loading or saving `part` of a file."""
    if stop.kind == "exiting":
        return SystemExit()  # Ends a daemon thread without a traceback.
    if stop.kind == "system":
        doing = verb.removesuffix("e") + "ing"
        return _system_error(stop.errno, f"{doing} {part} ({stop.detail})", file)
    if stop.kind == "end_of_file":
        cause = (
            f"the file now ends before byte {stop.offset + 1:,}. It was cut short after it was "
            "opened, or is being overwritten."
        )
    elif stop.kind == "driver":
        cause = (
            f"the CUDA call {stop.detail}. CUDA reports faults late, so the cause may be earlier "
            "work of this process."
        )
    else:
        cause = f"{stop.detail}."
    return TransferError(f"{printable(file)}: cannot {verb} {part}: {cause}")
