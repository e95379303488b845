import pytest
from support.packed import packable_model

import tensorlift


@pytest.fixture(scope="session")
def model():
    return packable_model()


@pytest.fixture
def packed_file(tmp_path, model):
    path = tmp_path / "packed.safetensors"
    tensorlift.save(model, path, pack=True, checksums=True, durable=False)
    return path
