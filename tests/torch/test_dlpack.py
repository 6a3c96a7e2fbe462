import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import XLA, assert_close, every_mode

import torch_xlaplugin as xla
from torch_xlaplugin._torch.dlpack import _device_copy
from torch_xlaplugin.utils import dlpack

pytestmark = every_mode


def test_other_libraries_take_a_pending_view():
    x = (torch.arange(6.0, device=XLA).view(2, 3) + 1).t()[1:]
    assert jnp.from_dlpack(x).tolist() == [[2, 5], [3, 6]]
    assert np.from_dlpack(x, device="cpu").tolist() == [[2, 5], [3, 6]]


@pytest.mark.parametrize(
    "export",
    [
        torch.from_dlpack,
        lambda x: torch.from_dlpack(torch.to_dlpack(x)),
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
        lambda x: dlpack.from_dlpack(dlpack.to_dlpack(x)),
        dlpack.from_dlpack,
        # What exports on a GPU, on whichever platform this is.
        lambda x: torch.from_dlpack(_device_copy(x)),
    ],
)
def test_an_export_is_a_copy(export):
    kind, _ = torch.ones(1, device=XLA).__dlpack_device__()
    if kind == torch.utils.dlpack.DLDeviceType.kDLCUDA and not torch.cuda.is_available():
        pytest.skip("This build of torch cannot take a GPU's memory.")
    for x in (
        torch.tensor([2**40, 1], device=XLA),
        torch.tensor([0, 2**40, 1], device=XLA)[1:] * 1,
    ):
        written, kept = export(x), export(x)
        written.zero_()
        x.add_(1)
        xla.sync(wait=True)
        assert (x.tolist(), kept.tolist()) == ([2**40 + 1, 2], [2**40, 1])


def test_an_import_is_a_copy():
    array = np.arange(6.0).reshape(2, 3)
    tensors = [dlpack.from_dlpack(array.T), torch.from_dlpack(array.T, device=XLA)]
    array[:] = 0
    assert {x.device for x in tensors} == {XLA}
    assert_close(tensors, [torch.arange(6.0).double().view(2, 3).t()] * 2)


@pytest.mark.cpu
def test_memory_is_shared_with_those_who_only_read_and_no_step_overwrites_it():
    array = jnp.arange(4096.0)
    x = dlpack.from_dlpack(array)
    view = torch.from_dlpack(x.__dlpack__(copy=False))
    assert view.data_ptr() == array.unsafe_buffer_pointer()
    views = [view]
    for _ in range(2):
        views.append(torch.from_dlpack(x.add_(1).__dlpack__(copy=False)))
    x.add_(1)
    xla.sync(wait=True)
    assert [each[0].item() for each in (array, *views, x)] == [0, 0, 1, 2, 3]


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(BufferError, match="can share its memory"):
        torch.ones(2, device=XLA)[1:].__dlpack__(copy=False)
    with pytest.raises(BufferError, match="require gradient"):
        torch.from_dlpack(torch.ones(1, device=XLA, requires_grad=True))
    with pytest.raises(ValueError, match="to_dlpack takes xla tensors"):
        dlpack.to_dlpack(torch.ones(1))


def test_a_raw_pointer_is_an_error_and_no_crash():
    alias = torch.from_dlpack(torch._C._to_dlpack(torch.ones(64, device=XLA)[32:]))
    with pytest.raises(RuntimeError, match="has no address"):
        alias.cpu()


def test_cpu_tensors_still_share_their_memory():
    x = torch.zeros(2)
    torch.from_dlpack(x).add_(1)
    torch.from_dlpack(torch.to_dlpack(x)).add_(1)
    assert x.tolist() == [2, 2]
