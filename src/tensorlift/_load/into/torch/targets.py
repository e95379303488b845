"""torch tensors and modules that are to be filled."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch.nn.modules.batchnorm import _NormBase

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.borrowed import TargetTensor, layout_of
from tensorlift._frameworks.device import UnsupportedError
from tensorlift._frameworks.torch.dtensor import (
    is_of_sharding,
    is_sharded,
    local_part,
    local_tensor,
)
from tensorlift._frameworks.torch.dtensor import sharded_like as sharded_like
from tensorlift._frameworks.torch.plain import PLAIN_TYPES
from tensorlift._frameworks.torch.saving import check_has_data, check_plain
from tensorlift._plan.boxes import index_of, shape_of
from tensorlift._plan.tiles import Tile

_DTYPE_NAMES = {
    it: str(it).removeprefix("torch.") for it in vars(torch).values() if type(it) is torch.dtype
}
_COUNTS_WRITES_IN_BULK = torch.__version__ >= "2.6"  # torch compares this as a version.


def describe_target(tensor: torch.Tensor) -> TargetTensor:
    """Nearly every tensor is one plain block of memory, which takes few calls to describe."""
    if (
        type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
    ):
        start, nbytes, storage = tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage()
        if start and nbytes and start + nbytes <= storage.data_ptr() + storage.nbytes():
            device, dtype = adapter.device_of(tensor), _DTYPE_NAMES[tensor.dtype]
            shape, span = tuple(tensor.shape), range(start, start + nbytes)
            identity = (device.name, start, dtype, shape, True)
            return TargetTensor(tensor, device, shape, dtype, identity, span, True, True)
    return _describe_any(tensor)


def _describe_any(tensor: torch.Tensor) -> TargetTensor:
    if with_memory := getattr(type(tensor), "with_memory", None):  # It is offloaded.
        return describe_target(with_memory(tensor))
    if is_sharded(tensor):
        local, box = local_part(tensor)
        found = replace(describe_target(local), part_of=(tuple(tensor.shape), box))
        return found if found.span else replace(found, identity=id(tensor))
    check_plain(tensor) if tensor.is_meta else check_has_data(tensor)
    device = adapter.device_of(tensor)
    shape, dtype = tuple(tensor.shape), _DTYPE_NAMES[tensor.dtype]
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    extent, dense, overlapping = layout_of(shape, strides, tensor.itemsize)
    if overlapping and not tensor.is_meta:
        raise UnsupportedError("several of its elements may share one place in memory")
    signs = (tensor.is_conj(), tensor.is_neg())
    contiguous = tensor.is_contiguous() and not any(signs)
    start = tensor.data_ptr() if adapter.has_address(tensor) else 0
    span = range(start, start + extent if start else 0)
    # Other devices have no addresses, but their storages still have an identity.
    place = start if span else (tensor.untyped_storage()._cdata, tensor.storage_offset())
    identity = (device.name, place, dtype, shape, contiguous or (*strides, *signs))
    return TargetTensor(tensor, device, shape, dtype, identity, span, dense, contiguous)


def state_of(module: torch.nn.Module) -> tuple[dict[str, Any], set[str], set[str]]:
    """Its state, the names that are only copies of that, and those that a file need not have."""
    state = module.state_dict(keep_vars=True)
    own: list[torch.Tensor | None] = []
    parts = parts_of(module)
    for part in parts:
        own += part._parameters.values()
        own += part._buffers.values()
    # torch lets files from before this counter existed load too.
    norms = {id(it) for it in parts if isinstance(it, _NormBase)}
    named = module.named_modules(remove_duplicate=False) if norms else ()
    optional = {_name(path, "num_batches_tracked") for path, it in named if id(it) in norms}
    known = set(map(id, own))
    copies = {name for name, value in state.items() if id(value) not in known}
    if copies:
        storages = set(map(_storage_of, own)) - {None}
        copies = {name for name in copies if _storage_of(state[name]) not in storages}
    return state, copies, optional


def parts_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    """It and all modules in it, in no order and perhaps twice. `modules` spells out each path."""
    parts = [module]
    for part in parts:
        if children := part._modules:
            parts += [it for it in children.values() if it is not None]
    return parts


def own_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What torch's `_load_from_state_dict` fills in this module, as opposed to its children."""
    members = (*module._parameters.items(), *module._buffers.items())
    unsaved = module._non_persistent_buffers_set
    return {name: it for name, it in members if it is not None and name not in unsaved}


def raw_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """`own_state` for the whole module, which is `state_dict` without its hooks."""
    return {
        _name(path, name): tensor
        for path, part in module.named_modules(remove_duplicate=False)
        for name, tensor in own_state(part).items()
    }


def is_offloaded_by_accelerate(module: torch.nn.Module) -> bool:
    """Whether accelerate keeps the weights elsewhere, and puts them in place for each pass."""
    hooks = (vars(part).get("_hf_hook") for part in module.modules())
    each = (hook for it in hooks for hook in getattr(it, "hooks", [it]))
    return any(getattr(hook, "weights_map", None) is not None and hook.offload for hook in each)


def mark_changed(tensors: Sequence[torch.Tensor]) -> None:
    """Autograd does not see writes through a pointer."""
    if _COUNTS_WRITES_IN_BULK:
        torch.autograd.graph.increment_version(tensors)
        return
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def is_plain_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta and not is_sharded(value)


def in_place_of(placeholder: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """A tensor of the same kind as one on the meta device. For a DTensor, `data` is its part."""
    if is_sharded(placeholder) or not isinstance(placeholder, torch.nn.Parameter):
        made = sharded_like(placeholder, data.detach()).requires_grad_(placeholder.requires_grad)
    else:
        made = torch.Tensor._make_subclass(type(placeholder), data, placeholder.requires_grad)
    made.__dict__.update(placeholder.__dict__)
    return made


def exchange_members(
    module: torch.nn.Module, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Gives a module the second tensor of each pair for the first. Returns the pairs that undo it.

    Where torch can, the two swap their contents, so that an optimizer still has the right object.
    """
    holders: dict[int, torch.Tensor] = {}  # By the id of a new tensor: what has its contents now.
    successors: dict[int, torch.Tensor] = {}  # By the id of an old one.
    undo = []
    for old, new in {id(old): (old, new) for old, new in pairs}.values():
        if id(new) not in holders:
            try:
                torch.utils.swap_tensors(old, new)  # type: ignore[no-untyped-call]
                undo.append((old, new))
            except RuntimeError:  # It has a view, or a weak reference as in an RNN.
                undo.append((new, old))
            holders[id(new)] = undo[-1][0]
        successors[id(old)] = holders[id(new)]
    for part, name, tensor in list(_members(module)):
        if id(tensor) in successors:
            # Not by setattr, which accelerate's init_empty_weights sends back to the meta device.
            members: Any = part._parameters if name in part._parameters else part._buffers
            members[name] = successors[id(tensor)]
    for part in module.modules():
        # FSDP2 takes note of new shards in these hooks, and pads them.
        for hook in filter(is_of_sharding, part._load_state_dict_post_hooks.values()):
            hook(part, None)
    return undo


def slots_of(module: torch.nn.Module) -> dict[str, tuple[dict[str, Any], str]]:
    """For each name, the dictionary and the key under which a module holds that tensor."""
    return {
        _name(path, name): (slots, name)
        for path, part in module.named_modules(remove_duplicate=False)
        for slots in (part._parameters, part._buffers)
        for name in slots
    }


def blank_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A tensor of the same kind and on the same device, with memory of its own."""
    if tensor.is_meta or is_sharded(tensor):
        blank = torch.empty_like(tensor, dtype=dtype)
    else:
        blank = adapter.device_of(tensor).empty_like(tensor)
    if is_sharded(tensor):
        return torch.nn.Parameter(blank, tensor.requires_grad)
    return in_place_of(tensor, blank)


def view_for(tensor: torch.Tensor, tile: Tile) -> torch.Tensor:
    """The tile's place in a tensor, in the shape of its source."""
    index = [
        it if axis is not None else it.start
        for it, axis in zip(index_of(tile.place), tile.axes, strict=True)
    ]
    axes = [axis for axis in tile.axes if axis is not None]
    view = tensor.detach()[tuple(index)].permute([axes.index(it) for it in range(len(axes))])
    assert view.shape == shape_of(tile.source)
    return view


def write(target: TargetTensor, values: torch.Tensor) -> None:
    """Of a DTensor's values, only this rank's part is written."""
    if target.part_of and target.value.numel():
        values = values[index_of(target.part_of[1])]
    if target.value.numel():
        with torch.inference_mode():
            target.value.detach().copy_(values.reshape(target.shape))


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    first, second = (it.contiguous().view(-1).view(torch.uint8) for it in (one, other))
    return torch.equal(first, second.to(first.device))


def unsaved_on_meta(module: torch.nn.Module, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The parameters, buffers and attributes on the meta device that `state` lacks."""
    found = {}
    for path, part in module.named_modules():
        held = [*part._parameters.items(), *part._buffers.items()]
        # The older weight_norm, spectral_norm and prune set their attribute anew for each pass.
        # transformers builds on the meta device itself, so its classes need none of theirs.
        if not (part._forward_pre_hooks or type(part).__module__.startswith("transformers.")):
            held += vars(part).items()
        for name, it in held:
            if isinstance(it, torch.Tensor) and it.is_meta and _name(path, name) not in state:
                found[_name(path, name)] = it
    members = {id(it) for it in state.values()} if found else ()
    return {name: it for name, it in found.items() if id(it) not in members}


def _name(path: str, name: str) -> str:
    return f"{path}.{name}".removeprefix(".").replace("_checkpoint_wrapped_module.", "")


def _members(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, torch.Tensor]]:
    for part in module.modules():
        for members in (part._parameters, part._buffers):
            yield from ((part, name, it) for name, it in members.items() if it is not None)


def _storage_of(value: Any) -> object:
    try:
        return local_tensor(value).untyped_storage().data_ptr() or None
    except (AttributeError, RuntimeError, ValueError):
        return None
