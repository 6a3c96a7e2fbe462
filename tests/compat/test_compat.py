"""The distribution in compat/, which makes `torch_xla` another name for this package."""

import importlib
import importlib.util
import pickle
import pkgutil

import pytest
import torch

import torch_xla
import torch_xlaplugin

MODULES = [
    module.name.removeprefix("torch_xlaplugin")
    for module in pkgutil.walk_packages(torch_xlaplugin.__path__, "torch_xlaplugin.")
    if "._" not in module.name
]


@pytest.mark.parametrize("suffix", ["", *MODULES])
def test_both_names_give_one_module(suffix):
    assert importlib.util.find_spec(f"torch_xla{suffix}") is not None
    module = importlib.import_module(f"torch_xla{suffix}")
    assert module is importlib.import_module(f"torch_xlaplugin{suffix}")
    assert module.__name__ == module.__spec__.name == f"torch_xlaplugin{suffix}"
    assert importlib.util.find_spec(f"torch_xla{suffix}") is not None


def test_a_module_that_does_not_exist_is_not_found():
    assert importlib.util.find_spec("torch_xla.no_such_module") is None
    with pytest.raises(ModuleNotFoundError, match=r"torch_xla\.no_such_module"):
        importlib.import_module("torch_xla.no_such_module")


def test_pickles_that_name_torch_xla_load():
    assert pickle.loads(b"ctorch_xla.amp.syncfree\nSGD\n.") is torch_xlaplugin.amp.syncfree.SGD


def test_a_script_for_release_2_4(capsys):
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as met
    from torch_xla.amp import GradScaler, autocast, syncfree

    device = xm.xla_device()
    weight = torch.ones(2, 2, device=device, requires_grad=True)
    optimizer, scaler = syncfree.SGD([weight], lr=0.5), GradScaler(init_scale=4, use_zero_grad=True)
    with autocast(device):
        loss = (weight @ weight).sum()
    scaler.scale(loss).backward()
    xm.all_reduce(xm.REDUCE_SUM, xm._fetch_gradients(optimizer), scale=1 / xm.xrt_world_size())
    scaler.step(optimizer)
    scaler.update()
    xm.add_step_closure(lambda value: xm.master_print(xm.get_ordinal(), value.item()), (loss,))
    xm.mark_step()
    xm.wait_device_ops()
    assert capsys.readouterr().out == "0 8.0\n"
    assert weight.tolist() == [[-1, -1]] * 2
    assert met.metric_data("ExecuteTime")[0] == 1


def test_a_script_for_release_2_9():
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    torch_xla.manual_seed(1, device=torch_xla.device())
    weight = torch.ones(2).to("xla").requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=1 / xr.world_size())
    with torch_xla.step(), torch.autocast("xla", dtype=torch.bfloat16):
        weight.sum().backward()
        xm.optimizer_step(optimizer)
    torch_xla.sync(wait=True, reset_scope=False)
    assert weight.tolist() == [0, 0]
