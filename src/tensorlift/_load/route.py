"""The one decision of how bytes get to a device."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from tensorlift._frameworks import Device
from tensorlift._pump import IO
from tensorlift._pump.settings import pump_enabled

RouteName: TypeAlias = Literal["gpu", "host", "framework"]


class Route(NamedTuple):
    name: RouteName  # What a report calls it.
    lands: bool  # Whether a job fills the device's own memory, or the framework copies to it.
    on_gpu: bool  # Whether that memory is a GPU's.


_HOST = Route("host", lands=True, on_gpu=False)
_DRIVER = Route("gpu", lands=True, on_gpu=True)
_PORTABLE_RING = Route("framework", lands=True, on_gpu=True)
_FRAMEWORK = Route("framework", lands=False, on_gpu=False)


def route_to(device: Device, io: IO) -> Route:
    if device.kind == "host":
        return _HOST if pump_enabled(io) else _FRAMEWORK
    if device.kind != "gpu" or not device.pump_reaches(io):
        return _FRAMEWORK
    return _DRIVER if device.has_driver else _PORTABLE_RING


def reported_route(routes: Mapping[Device, Route]) -> RouteName:
    """The one name for a call that loaded to several devices."""
    names = {"framework" if device.copies else route.name for device, route in routes.items()}
    return "gpu" if "gpu" in names else "framework" if "framework" in names else "host"
