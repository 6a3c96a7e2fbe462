import io

import pytest
import torch
from support import XLA

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin import runtime
from torch_xlaplugin.debug import metrics


def test_there_is_one_device_and_one_rank():
    platform = runtime.device_type()
    assert platform in ("CPU", "CUDA", "TPU") and xm.xla_device_hw("xla:0") == platform
    assert xla.device() == xla.device(0) == xm.xla_device() == xm.xla_device(0, platform) == XLA
    assert (xla.devices(), xla.device_count()) == ([XLA], 1)
    assert xm.get_xla_supported_devices() == xm.get_xla_supported_devices(platform) == ["xla:0"]
    assert runtime.world_size() == xm.xrt_world_size() == 1
    assert runtime.global_ordinal() == xm.get_ordinal() == xm.get_local_ordinal() == 0
    assert runtime.global_runtime_device_count() >= 1
    assert xm.is_master_ordinal() and xm.is_master_ordinal(local=False)
    assert xm.is_xla_tensor(torch.empty(1, device=XLA)) and not xm.is_xla_tensor(torch.empty(1))


def test_other_devices_are_refused():
    other = "TPU" if runtime.device_type() == "CPU" else "CPU"
    assert xm.get_xla_supported_devices(other) == []
    with pytest.raises(RuntimeError, match="Set PJRT_DEVICE"):
        xm.xla_device(devkind=other)
    with pytest.raises(IndexError, match="one xla device"):
        xla.device(1)
    with pytest.raises(ValueError, match="Expected an xla device"):
        xla.manual_seed(0, "cpu")


def test_all_reduce_copies_a_tensor_and_changes_a_list_in_place():
    x = torch.full((2,), 4.0, device=XLA)
    xm.all_reduce(xm.REDUCE_MAX, x, groups=[[0]]).zero_()
    assert xm.all_reduce("sum", x, scale=0.5).tolist() == [2, 2]
    tensors = [x]
    assert xm.all_reduce("sum", tensors, scale=0.25) is tensors
    assert x.tolist() == [1, 1]
    with pytest.raises(ValueError, match="Unknown reduction 'mean'"):
        xm.all_reduce("mean", x)
    with pytest.raises(ValueError, match="the only rank is 0"):
        xm.all_reduce("sum", x, groups=[[0, 1]])


def test_optimizer_step_passes_its_arguments_on_and_can_end_the_step():
    used, unused = (torch.ones(2).to(XLA).requires_grad_() for _ in range(2))
    optimizer = torch.optim.SGD([{"params": [unused]}, {"params": [used]}], lr=1)
    used.sum().backward()
    (gradient,) = xm._fetch_gradients(optimizer)
    gradient.mul_(3)
    assert xm.optimizer_step(optimizer, barrier=True, optimizer_args={"closure": lambda: 7}) == 7
    assert metrics.counter_value("MarkStep") == 1
    assert used.tolist() == [-2, -2]


def test_save_writes_cpu_tensors_that_share_their_storage(tmp_path):
    base = torch.arange(4.0, device=XLA)
    xm.save({"base": base, "rest": [base[2:], "text"]}, tmp_path / "state.pt")
    loaded = torch.load(tmp_path / "state.pt")
    loaded["rest"][0].zero_()
    assert loaded["base"].is_cpu and loaded["base"].tolist() == [0, 1, 0, 0]
    torch.save(base, tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt").device == XLA


def test_master_print_writes_where_it_is_told():
    file = io.StringIO()
    xm.master_print("loss", 1, fd=file, flush=True)
    assert file.getvalue() == "loss 1\n"


def test_sending_a_lone_tensor_gives_a_list_of_it():
    (sent,) = xm.send_cpu_data_to_device(torch.ones(3, 2), "xla")
    assert (sent.shape, sent.device.type) == ((3, 2), "xla")
