"""What differs between the versions of torch that are supported."""

import pytest
import torch

needs_fp4 = pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="torch has no F4")
needs_e8m0 = pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="torch has no E8M0")


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")
