"""Bringing a model to a budget: which weights are on the GPU, which are pinned and which stream."""

import operator
import sys
import traceback
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from tensorlift._encodings import Encoding
from tensorlift._frameworks import torch as adapter
from tensorlift._offload.admission import adapter_of
from tensorlift._offload.compiling import CompileWatch
from tensorlift._offload.encoded import EncodedUnit, staging_bytes
from tensorlift._offload.home import plain_mode
from tensorlift._offload.offloaded_model import OffloadedModel
from tensorlift._offload.placement import is_expert, least_bytes, plan_for
from tensorlift._offload.scopes import Scope, find_scopes
from tensorlift._offload.sources import Unpinned, pin_units
from tensorlift._offload.streamer import Streamer
from tensorlift._offload.weights import Unit, Weight, empty_bytes, find_units, separate
from tensorlift._os.machine import available_memory
from tensorlift._plan.batches import gpu_aligned
from tensorlift._pump import IO

# With no budget given, the share of the GPU's free memory and of the host's that weights take.
_GPU_SHARE, _HOST_SHARE = 0.75, 0.5
_IS_RESIDENT = operator.attrgetter("is_resident")
_REMOVED = "this tensor belongs to an offload that has been removed. Take it from the model again."


class Manager:
    def __init__(
        self,
        components: Mapping[str, Any],
        gpu: adapter.TorchGpu,
        host_bytes: int | None,
        encoding: Encoding | None = None,
    ) -> None:
        """Changes nothing in the model yet."""
        with plain_mode():
            self._units = units = find_units(components, adapter_of(components))
        # Only the driver pins memory of an exact size, and runs the kernel.
        self._gpu, self._host_bytes = gpu, host_bytes if gpu.has_driver else 0
        self._codec, self._staging_bytes = None, 0
        if encoding and gpu.has_driver and encoding.codec.runs_on(gpu.ordinal):
            self._codec = encoding.codec(IO())
            self._staging_bytes = staging_bytes(units, self._codec)
        experts = {number for number, unit in enumerate(units) if is_expert(unit)}
        self._streamer = Streamer(units, experts, gpu)
        self._model = OffloadedModel(components, units, gpu, self._streamer)
        self._budget: int | None = None  # 0 while parked, and None before the first `resize`.
        self.resident_bytes = self.streamed_bytes = 0
        self._autocast: torch.dtype | None = None  # Its dtype, once the model was trained under it.
        self._compiling = CompileWatch(components)
        self._counted_fixed: int | None = None  # Their bytes, until a training pass has checked.
        self._training_has_changed = False

    @property
    def pinned_bytes(self) -> int:
        return sum(source.pinned_bytes for source in self._streamer.sources.values())

    @property
    def least_bytes(self) -> int:
        return self._fixed_bytes() + least_bytes(self._units, self._scopes())

    def check(self, gpu_bytes: int | None) -> int:
        """The budget to take."""
        least = self.least_bytes
        budget = max(least, self._usual_budget(), 1) if gpu_bytes is None else gpu_bytes
        if 0 < budget < least:
            raise ValueError(
                f"gpu_bytes={budget:,} is too little for this model. The least that works is "
                f"{least:,}, which holds its buffers, any adapter and its largest module."
            )
        return budget

    def resize(self, gpu_bytes: int | None) -> None:
        """If it raises, the model is as it was."""
        with self._streamer.lock, plain_mode():
            self._model.release_changed()
            budget, before = self.check(gpu_bytes), self._budget
            try:
                if before is None:
                    separate(_weights_of(self._units))
                self._arrange(budget, returning=before == 0)
            except BaseException as error:
                # A traceback keeps its frames' variables, and with them the memory.
                traceback.clear_frames(error.__traceback__)
                self.remove() if before is None else self._arrange(before, returning=False)
                raise
            self._budget = budget

    def remove(self) -> None:
        """If it is interrupted, the model is parked."""
        with self._streamer.lock, plain_mode():
            self._model.release_changed()
            self._arrange(0, returning=False)
            self._budget = 0
            self._model.bring_fixed_back()
            for weight in filter(_IS_RESIDENT, _weights_of(self._units)):
                weight.evict()
            # First, so that the model never holds a parameter that is still empty.
            for unit in self._units:
                self._unpin(unit)
            self._model.restore_parameters()
            self._model.remove_hooks()
            self._streamer.refusal = _REMOVED

    def _begin_pass(self, module: torch.nn.Module) -> None:
        with self._streamer.lock:
            self._streamer.begin_pass()
            if torch._C._current_graph_task_id() == -1 and self._is_outdated(module):
                self.resize(max(self._budget or 0, self.least_bytes))

    def _is_outdated(self, module: torch.nn.Module) -> bool:
        """Whether the model is now compiled or trained in a way that needs other room."""
        if self._compiling.has_changed:
            return True
        self._training_has_changed |= self._trains_differently(module)
        return self._training_has_changed and not self._model.awaits_backward

    def _trains_differently(self, module: torch.nn.Module) -> bool:
        if not torch.is_grad_enabled():
            return False
        device = self._model.device.type
        if torch.is_autocast_enabled(device) and self._autocast != torch.get_autocast_dtype(device):
            self._autocast = torch.get_autocast_dtype(device)
            return True
        if not module.training or self._counted_fixed is None:
            return False
        counted, self._counted_fixed = self._counted_fixed, None
        return counted < self._fixed_bytes()  # An adapter was added.

    def _scopes(self) -> list[Scope]:
        return list(find_scopes(self._model.components, self._model.weight_of, self._autocast))

    def _arrange(self, budget: int, returning: bool) -> None:
        """What leaves the GPU goes first, so the weights never take more than the larger budget."""
        self._model.end_loans()
        self._training_has_changed = False
        self._streamer.stop()
        scopes, self._compiling = self._scopes(), CompileWatch(self._model.components)
        self._model.hook(self._begin_pass, scopes)
        self._streamer.link.staging = None
        self.resident_bytes = self.streamed_bytes = 0
        if not budget:
            self._keep_only([])
            self._model.park_fixed()
            self._gpu.calls.empty_cache()
            return

        self._counted_fixed = fixed = self._fixed_bytes()
        plan = plan_for(self._units, scopes, max(budget - fixed, least_bytes(self._units, scopes)))
        resident = [self._units[number] for number in sorted(plan.resident)]
        resident = [unit for unit in resident if not _is_held_on_host(unit)]
        staying = set(resident)
        streamed = [unit for unit in self._units if unit not in staying]
        self._keep_only(resident)
        # A model that has been parked once is likely to come back often.
        fused = {self._units[number] for number, count in plan.cache.experts.items() if count > 1}
        self._pin(streamed + resident if returning else streamed, fused, budget)
        self._model.place_fixed()
        self._streamer.link.staging = empty_bytes(self._gpu, self._staging_bytes)
        self._load([unit for unit in resident if not all(map(_IS_RESIDENT, unit.weights))])
        on_gpu = set(_weights_of(resident))
        self._model.swap_parameters(on_gpu.difference(*(it.weights for it in plan.scopes)))
        self._streamer.start(plan.arena_bytes, plan.cache)
        self._model.begin_loans(plan.scopes, on_gpu)
        self.streamed_bytes = sum(unit.weight_bytes for unit in streamed)
        self.resident_bytes = sum(unit.weight_bytes for unit in resident)
        self.resident_bytes += sum(self._model.fixed_bytes())

    def _keep_only(self, resident: Sequence[Unit]) -> None:
        staying = set(filter(_IS_RESIDENT, _weights_of(resident)))
        self._model.swap_parameters(staying)
        for weight in filter(_IS_RESIDENT, _weights_of(self._units)):
            if weight in staying:
                continue
            if weight.home.is_held:
                self._streamer.evict_when_returned(weight)
            else:
                weight.evict()

    def _pin(self, units: Sequence[Unit], in_parts: Collection[Unit], budget: int) -> None:
        """Pins as many as `host_bytes` allows, in this order. Parts of a unit cannot be encoded."""
        sources = self._streamer.sources
        for unit in units:
            source = sources[unit]
            if isinstance(source, EncodedUnit) and (unit in in_parts or source.is_outdated):
                self._unpin(unit)
        pinned, limit = self.pinned_bytes, self._host_bytes
        if limit is None:
            for_gpu = budget if self._gpu.shares_host_memory() else 0
            limit = int((available_memory() + pinned - for_gpu) * _HOST_SHARE)
        plain = []
        for unit in units:
            # Measuring reads a unit, so one that cannot fit is left alone.
            if sources[unit].pinned_bytes or pinned + unit.weight_bytes // 2 > limit:
                continue
            if _is_held_on_host(unit):
                continue
            encoded = (
                EncodedUnit(unit, self._codec) if self._codec and unit not in in_parts else None
            )
            if not (encoded and encoded.shrinks):
                if pinned + unit.weight_bytes <= limit:
                    plain.append(unit)
                    pinned += unit.weight_bytes
            elif pinned + encoded.pinned_bytes <= limit:
                try:
                    encoded.pin(self._gpu.ordinal)
                except (MemoryError, OSError):
                    break
                sources[unit] = encoded
                pinned += encoded.pinned_bytes
        for unit, source in pin_units(plain, self._gpu.ordinal):
            sources[unit] = source

    def _unpin(self, unit: Unit) -> None:
        """Leaves its weights in ordinary host tensors."""
        for weight in unit.weights:
            weight.restore_host()
        source, self._streamer.sources[unit] = self._streamer.sources[unit], Unpinned(unit)
        source.close()

    def _load(self, units: Sequence[Unit]) -> None:
        link, loaded, arrivals = self._streamer.link, {}, []
        link.stream.follow_caller()
        try:
            for unit in units:
                loaded.update({it: empty_bytes(self._gpu, it.nbytes) for it in unit.weights})
                targets = [loaded[weight] for weight in unit.weights]
                arrivals.append(self._streamer.sources[unit].send(link, targets))
            for arrival in arrivals:
                arrival()
        finally:
            link.stop()
        for weight, tensor in loaded.items():
            if not weight.is_resident:
                weight.make_resident(tensor)

    def _fixed_bytes(self) -> int:
        return self._staging_bytes + sum(map(gpu_aligned, self._model.fixed_bytes()))

    def _usual_budget(self) -> int:
        self._gpu.calls.empty_cache()
        held = self.resident_bytes + self._streamer.held_bytes
        return int(min(self._gpu.free_bytes() + held, sys.maxsize) * _GPU_SHARE)


def _weights_of(units: Sequence[Unit]) -> list[Weight]:
    return [weight for unit in units for weight in unit.weights]


def _is_held_on_host(unit: Unit) -> bool:
    return any(weight.is_held_on_host for weight in unit.weights)
