"""Telling whether memory on a GPU has changed, without sending it over the link."""

import functools

import torch

_ROW_WORDS = 1 << 14
_ROWS_AT_ONCE = 256  # Their products take 32 MiB.
_WORDS = {0: torch.int32, 2: torch.int16}  # By the bytes that int32 would leave over.


def fingerprint(memory: torch.Tensor) -> torch.Tensor | None:
    """The fingerprint of flat bytes, or None where the GPU has no room to work it out.

    Each row of words is multiplied by random 64-bit keys and summed. Whatever changes in a row,
    the chance that its sum stays the same is at most 1 in 2**33.
    """
    words = memory.view(_WORDS.get(len(memory) % 4, torch.uint8))
    whole = len(words) - len(words) % _ROW_WORDS
    rows = words[:whole].view(-1, _ROW_WORDS)
    blocks = [*torch.split(rows, _ROWS_AT_ONCE), words[None, whole:]]
    try:
        keys = _keys().to(memory.device)
        return torch.cat([(it * keys[: it.shape[1]]).sum(1) for it in blocks]).cpu()
    except torch.cuda.OutOfMemoryError:
        return None


def is_unchanged(memory: torch.Tensor, before: torch.Tensor | None) -> bool:
    """Whether the bytes still have that fingerprint. False where that is not known."""
    return before is not None and (now := fingerprint(memory)) is not None and now.equal(before)


@functools.cache
def _keys() -> torch.Tensor:
    keys = torch.empty(_ROW_WORDS, dtype=torch.int64, device="cpu")
    return keys.random_(-(1 << 63), None, generator=torch.Generator().manual_seed(0))
