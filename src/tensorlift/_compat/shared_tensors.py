"""Finding the torch tensors that share memory, as safetensors' `save_model` does."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import torch


def storage_ptr(tensor: torch.Tensor) -> int:
    """The address of the whole storage, or 0 where the tensor has none."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return 0


def storage_size(tensor: torch.Tensor) -> int:
    """The bytes of the whole storage."""
    return int(tensor.untyped_storage().nbytes())


def end_ptr(tensor: torch.Tensor) -> int:
    """The address after its last element."""
    if not tensor.numel():
        return tensor.data_ptr()
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def is_complete(tensor: torch.Tensor) -> bool:
    """Whether it covers all of its storage."""
    start = tensor.data_ptr()
    covers = storage_size(tensor) == tensor.nbytes == end_ptr(tensor) - start
    return covers and start == storage_ptr(tensor)


def find_shared_tensors(state_dict: Mapping[str, torch.Tensor]) -> list[set[str]]:
    """Groups of names whose ranges of one storage overlap, those of a single name included."""
    by_storage = defaultdict(list)
    for name, tensor in state_dict.items():
        if (
            not tensor.is_meta
            and (address := storage_ptr(tensor))
            and (size := storage_size(tensor))
        ):
            by_storage[tensor.device, address, size].append(name)
    groups: list[set[str]] = []
    for names in by_storage.values():
        if len(names) == 1:
            groups.append(set(names))
            continue
        reach = 0
        for name in sorted(names, key=lambda name: (state_dict[name].data_ptr(), name)):
            if state_dict[name].data_ptr() >= reach:
                groups.append(set())
            groups[-1].add(name)
            reach = max(reach, end_ptr(state_dict[name]))
    return groups


def remove_duplicate_names(
    state_dict: Mapping[str, torch.Tensor],
    *,
    preferred_names: Iterable[str] | None = None,
    discard_names: Iterable[str] | None = None,
) -> dict[str, list[str]]:
    """From each name to keep to those that it covers. Refuses a group that nothing covers."""
    groups = find_shared_tensors(state_dict)
    for group in groups:
        if not any(is_complete(state_dict[name]) for name in group):
            raise RuntimeError(
                "Error while trying to find names to remove to save state dict, but found no "
                f"suitable name to keep for saving amongst: {group}. None is covering the entire "
                "storage.Refusing to save/load the model since you could be storing much more "
                "memory than needed. Please refer to "
                "https://huggingface.co/docs/safetensors/torch_shared_tensors for more "
                "information. Or open an issue."
            )
    found = duplicates(state_dict, set(preferred_names or ()), set(discard_names or ()))
    return defaultdict(list, found)


def duplicates(
    state_dict: Mapping[str, torch.Tensor],
    preferred: Collection[str] = (),
    discarded: Collection[str] = (),
) -> dict[str, list[str]]:
    """From each name to keep to those that it covers. Other views stand for themselves."""
    covered = {}
    for group in find_shared_tensors(state_dict):
        if len(group) == 1:
            continue
        # A record of a tie cannot say how a view is strided, so only plain views are left out.
        plain = {name for name in group if _is_plain_view(state_dict[name])}
        complete = [name for name in plain if is_complete(state_dict[name])]
        parts = [(complete, plain)] if complete else []
        parts += [(t, set(t)) for t in _twins(state_dict, group - plain if complete else group)]
        for candidates, names in parts:
            kept = min(candidates, key=lambda n: (n not in preferred, n in discarded, n))
            if others := sorted(names - {kept}):
                covered[kept] = others
    return covered


def _is_plain_view(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _twins(state_dict: Mapping[str, torch.Tensor], names: Iterable[str]) -> Iterable[list[str]]:
    by_view = defaultdict(list)
    for name in sorted(names):
        it = state_dict[name]
        by_view[it.data_ptr(), it.dtype, it.shape, it.stride(), it.is_conj(), it.is_neg()].append(
            name
        )
    return by_view.values()
