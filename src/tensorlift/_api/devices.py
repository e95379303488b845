"""Opening a device and allocating on it, with errors that name the file."""

import warnings

from tensorlift._api.records import Route
from tensorlift._frameworks import Device, UnsupportedError, open_device
from tensorlift._pump import IO, gpu_problem
from tensorlift._pump.settings import pump_enabled
from tensorlift._text import printable, quoted
from tensorlift.errors import MismatchError, TransferError, _both

# What frameworks raise for an absent or full device, and for a shape that they cannot hold.
PLACING_ERRORS = (
    UnsupportedError,
    ImportError,
    RuntimeError,
    AssertionError,
    MemoryError,
    ValueError,
    TypeError,
)

_problems_warned_of: set[str] = set()


def device_for(file: str, framework: str, device: object) -> Device:
    try:
        return open_device(framework, device)
    except (RuntimeError, AssertionError) as error:
        raise _keeping_type(error, f"{printable(file)}: cannot use device {device!r}") from error


def cannot_place(file: str, name: str, device: Device, error: Exception) -> Exception:
    """Words one of `PLACING_ERRORS`."""
    context = f"{printable(file)}: cannot put tensor {quoted(name)} on {device.name}"
    if isinstance(error, UnsupportedError):
        return MismatchError(f"{context}: {error}.")
    return _keeping_type(error, context)


def _keeping_type(error: Exception, context: str) -> Exception:
    """Programs catch the framework's own types, above all its out-of-memory error."""
    kind: type = MemoryError if isinstance(error, MemoryError) else type(error)
    return _both(TransferError, kind)(f"{context}: {error}")


def choose_route(device: Device, io: IO) -> Route:
    if device.kind == "cuda" and pump_reaches(device.ordinal, io):
        return "gpu"
    return "host" if device.kind == "host" and pump_enabled(io) else "framework"


def pump_reaches(gpu: int, io: IO) -> bool:
    if not pump_enabled(io):
        return False
    problem = gpu_problem(gpu)
    if problem is not None and problem not in _problems_warned_of:
        _problems_warned_of.add(problem)
        message = f"tensorlift cannot use the CUDA driver ({problem}), so GPU copies are slower."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return problem is None
