import pytest

import tensorlift
from tensorlift._load import plan
from tensorlift._record import ahead


@pytest.fixture
def saved(tmp_path):
    """Saves tensors, and returns the paths of their files."""

    def save(tensors, **options):
        tensorlift.save(tensors, folder := tmp_path / str(len(list(tmp_path.iterdir()))), **options)
        return sorted(map(str, folder.glob("*.safetensors")))

    return save


@pytest.fixture
def small_slabs(monkeypatch):
    """So that a small model goes round them many times. Returns what may be read ahead."""
    monkeypatch.setattr(plan, "_GPU_SLAB_BYTES", 64 << 10)
    monkeypatch.setattr(ahead, "_WAVE_BYTES", 256 << 10)
    monkeypatch.setattr(ahead, "_AHEAD_BYTES", 384 << 10)
    return (384 + 64) << 10
