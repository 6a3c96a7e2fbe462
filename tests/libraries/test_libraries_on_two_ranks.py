"""Each step on two ranks sees all 16 rows, so it must equal a step on them in one process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from lightning_runs import QUIET, Classifier, loader, network
from support import assert_close

from torch_xlaplugin._runtime import peers


def trained(momentum=0):
    x, y = loader(16).dataset.tensors
    optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.5, momentum=momentum)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.sweep
def test_accelerates_launcher_with_fsdp(tmp_path, version):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "2"]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    script = Path(__file__).with_name("accelerate_with_fsdp.py")
    command = [*launcher, *address, "--use_fsdp", "--fsdp_version", version, script, tmp_path / "w"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert_close(torch.load(tmp_path / "w"), trained().state_dict())


@pytest.mark.parametrize(
    "start", [[], pytest.param(["-m", "torch_xlaplugin", "run"], marks=pytest.mark.sweep)]
)
@pytest.mark.sweep
def test_trainers_own_fsdp_option_trains_saves_and_resumes(tmp_path, start):
    address = ["--master-addr=127.0.0.1", f"--master-port={peers.free_ports(1)[0]}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    script = Path(__file__).with_name("trainer_with_fsdp.py")
    run = subprocess.run([*launcher, *start, script, tmp_path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_close(weights, trained(0.9).state_dict(prefix="network."))


def test_lightning_and_trainer_match_one_process_with_the_whole_batch(tmp_path):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path]
    environment = os.environ | {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "2"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, default_root_dir=tmp_path, **QUIET)
    trainer.fit(model := Classifier(), loader(16, batch_size=16))
    for strategy in "xla", "ddp_fork":
        assert_close(torch.load(tmp_path / f"{strategy}.pt"), model.state_dict())

    x, model = loader(16).dataset.tensors[0], trained()
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), model(x[:13]))
