"""The one place where a failure of the pump, native or portable, becomes a public error."""

import traceback

from tensorlift._pump.compiled import Failure
from tensorlift._pump.table import CopyTable, Verb
from tensorlift._text import printable, quoted
from tensorlift.errors import TransferError, _system_error

_UNNAMED = {"load": "its tensors", "save": "it", "move": "tensors"}


def misuse(detail: str) -> Failure:
    return Failure("misuse", detail, 0, 0, 0)


def clear_frames(error: BaseException) -> None:
    """A traceback keeps its frames' variables, and with them tensors and open files."""
    for each in filter(None, (error, error.__context__)):
        traceback.clear_frames(each.__traceback__)


def part_named(verb: Verb, tensor_name: str | None) -> str:
    return _UNNAMED[verb] if tensor_name is None else f"tensor {quoted(tensor_name)}"


def error_in_table(failure: Failure, table: CopyTable | None) -> BaseException:
    if table is None:
        return public_error(failure, "load", "<job>", "its tensors")
    part = part_named(table.verb, table.tensor_at(failure.args[-1]))
    return public_error(failure, table.verb, table.file.name, part)


def public_error(failure: Failure, verb: Verb, file: str, part: str) -> BaseException:
    kind, detail, errno, _, offset = failure.args
    if kind == "exiting":
        return SystemExit()  # Ends a daemon thread without a traceback.
    if kind == "system":
        return _system_error(errno, f"{verb.removesuffix('e')}ing {part} ({detail})", file)
    if kind == "end_of_file":
        cause = (
            f"the file now ends before byte {offset + 1:,}. It was cut short after it was "
            "opened, or is being overwritten."
        )
    elif kind == "driver":
        cause = (
            f"the CUDA call {detail}. CUDA reports faults late, so the cause may be earlier "
            "work of this process."
        )
    else:
        cause = f"{detail}."
    return TransferError(f"{printable(file)}: cannot {verb} {part}: {cause}")
