"""`RandomState`: the global random generators of a process, as one object with a state."""

import random
import sys
from collections.abc import Mapping
from typing import Any

from tensorlift._frameworks import is_instance

# Those of torch's backends that start on first use, and have a generator for each device.
_LAZY_BACKENDS = ("cuda", "xpu")


class RandomState:
    """The global random generators of Python, NumPy, torch and torch's GPUs.

    Put one into a training state, and a load with `into=` makes them go on where they were saved.
    Generators that a program has made itself are not part of it.

    In a distributed save, each rank keeps its own. A rank that the saved run did not have takes the
    generators on which all ranks agreed, and leaves its others as the program has seeded them. Any
    other save holds those of the one process that made it.
    """

    def state_dict(self) -> dict[str, Any]:
        """A copy of the generators' states. It imports no torch, and starts no GPU."""
        import numpy

        version, words, next_gauss = random.getstate()
        state: dict[str, Any] = {
            "python": (version, numpy.array(words, numpy.uint32), next_gauss),
            "numpy": numpy.random.get_state(legacy=False),
        }
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state()
            for name in _LAZY_BACKENDS:
                if (backend := getattr(torch, name)).is_initialized():
                    current, states = backend.current_device(), backend.get_rng_state_all()
                    state[name] = {"current": current, "devices": states}
            if torch.backends.mps.is_available():
                state["mps"] = torch.mps.get_rng_state()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets the generators that the state has. Those of GPUs that are absent are passed over."""
        import numpy

        if unknown := state.keys() - {"python", "numpy", "torch", "mps", *_LAZY_BACKENDS}:
            raise ValueError(f"this is not the state of a RandomState: it has {unknown.pop()!r}")
        if "python" in state:
            version, words, next_gauss = state["python"]
            random.setstate((version, tuple(words.tolist()), next_gauss))
        if "numpy" in state:
            numpy.random.set_state(state["numpy"])
        if state.keys() - {"python", "numpy"}:
            _set_torch_generators(state)


def _set_torch_generators(state: Mapping[str, Any]) -> None:
    import torch

    if "torch" in state:
        torch.set_rng_state(state["torch"].cpu())
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"].cpu())
    for name in _LAZY_BACKENDS:
        if name in state and (backend := getattr(torch, name)).is_available():
            # Left to start later, it would apply an earlier `manual_seed` after these states.
            backend.init()
            states = dict(enumerate(state[name]["devices"][: backend.device_count()]))
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                # A rank uses one GPU, whose number depends on how the ranks are spread over hosts.
                states[backend.current_device()] = state[name]["devices"][state[name]["current"]]
            for index, it in states.items():
                backend.set_rng_state(it.cpu(), index)


def state_for_rank(states: Mapping[int, Mapping[str, Any]], rank: int) -> Mapping[str, Any]:
    """What a rank takes from the states that another number of ranks has saved."""
    if rank in states:
        return states[rank]
    first, *others = states.values()
    return {
        name: it
        for name, it in first.items()
        if all(_plain(_in_use(name, it)) == _plain(_in_use(name, o.get(name))) for o in others)
    }


def _in_use(name: str, state: Any) -> Any:
    return state["devices"][state["current"]] if name in _LAZY_BACKENDS and state else state


def _plain(state: Any) -> Any:
    """The same in a form that == compares."""
    if isinstance(state, Mapping):
        return {key: _plain(it) for key, it in state.items()}
    if isinstance(state, list | tuple):
        return [_plain(it) for it in state]
    is_array = is_instance(state, "torch", "Tensor") or is_instance(state, "numpy", "ndarray")
    return state.tolist() if is_array else state
