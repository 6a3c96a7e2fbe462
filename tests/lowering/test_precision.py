import pytest
import torch
import torch.nn.functional as F
from support import XLA

from torch_xlaplugin import backends
from torch_xlaplugin.core import xla_model as xm


@pytest.fixture
def _restored_flags():
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("setting", "expected"), [("highest", "HIGHEST"), ("high", "HIGH")])
def test_torchs_flags_reach_products_and_convolutions(_restored_flags, setting, expected):
    x = torch.ones(1, 1, 3, 3).to(XLA)
    torch.set_float32_matmul_precision(setting)
    assert f"[{expected}, {expected}]" in xm.get_stablehlo([x @ x])
    # Importing torch's op_db forbids plain assignment to these flags for the rest of the process.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=setting == "high"):
        assert f"precision {expected}>" in xm.get_stablehlo([F.conv2d(x, x)])


def test_the_default_precision_of_torch_xla_is_a_tpus_fastest(_restored_flags):
    x = torch.ones(1, 1, 3, 3).to(XLA)
    for setting in ("high", "default", "highest", "default"):
        backends.set_mat_mul_precision(setting)
        assert f"[{setting.upper()}, {setting.upper()}]" in xm.get_stablehlo([x @ x])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert "precision DEFAULT>" in xm.get_stablehlo([F.conv2d(x, x)])
