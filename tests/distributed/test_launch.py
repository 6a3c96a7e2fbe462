import os
import signal

import pytest
import small_transformer as st
import torch
from jobs import Script, torchrun
from support import assert_close

import torch_xlaplugin
from torch_xlaplugin._runtime import world
from torch_xlaplugin.distributed import xla_multiprocessing as xmp

DDP = """
    import small_transformer as st, torch, torch.distributed as dist, torch_xla
    import torch_xla.core.xla_model as xm, torch_xla.distributed.xla_backend
    from support import samples
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    def main(rank, steps):
        dist.init_process_group("xla", init_method="xla://")
        model = st.transformer()
        model[0].weight.data += rank  # DDP starts every rank from the first one's weights.
        model = torch.nn.parallel.DistributedDataParallel(model.to("xla"))
        optimizer = st.adamw(model)
        batches = [st.batch(step).chunk(2)[rank] for step in range(steps)]
        counts = []
        for tokens in MpDeviceLoader(batches, torch_xla.device()):
            xm.wait_device_ops()
            counts.append((samples("ExecuteTime"), st.compiles()))
            optimizer.zero_grad()
            loss = st.loss_of(model, tokens)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if rank == 0:
                xm.add_step_closure(print, [loss])
        xm.save((model.module.state_dict(), counts), f"{rank}.pt", master_only=False)

    if __name__ == "__main__":
        torch_xla.launch(main, args=(20,))
"""


@pytest.mark.sweep
def test_ddp_matches_one_process_on_the_whole_batch(tmp_path):
    with Script(tmp_path, DDP, CPU_NUM_DEVICES="2") as script:
        assert script.finish() == 0, script.output
    reference = st.transformer()
    st.train(reference, st.adamw(reference), range(20))
    for rank in range(2):
        state, counts = torch.load(tmp_path / f"{rank}.pt")
        assert_close(state, reference.state_dict(), atol=1e-4, rtol=0)
        runs, programs = counts[3]
        assert counts[3:] == [(runs + step, programs) for step in range(17)]


# Rank 0 waits inside a step's collective when the trouble comes to rank 1.
TROUBLE = """
    import os, signal, sys, time, torch, torch_xla, torch_xla.core.xla_model as xm

    torch_xla._runtime.messages.STUCK_SECONDS = 1

    def main(rank):
        weight = torch.ones(4, device="xla")
        for step in range(100):
            weight = xm.all_reduce("sum", weight, scale=0.5)
            if (rank, step) == (1, 3):
                time.sleep(0.5)
                print("TROUBLE", flush=True)
                {trouble}
            torch_xla.sync(wait=True)

    if __name__ == "__main__":
        torch_xla.launch(main, start_method="{method}")
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.mark.parametrize(
    ("trouble", "method", "report"),
    [
        (KILL, "spawn", "process 1 terminated with signal SIGKILL"),
        pytest.param(
            "raise KeyError('no such batch')",
            "fork",
            "KeyError: 'no such batch'",
            marks=pytest.mark.sweep,
        ),
        pytest.param(
            "sys.exit(7)", "fork", "process 1 terminated with exit code 7", marks=pytest.mark.sweep
        ),
        ("return", "fork", "rank 0 waits for rank 1, which has already finished"),
        ("raise KeyError('no such batch')", "torchrun", "KeyError: 'no such batch'"),
        (
            "weight = xm.all_reduce('max', weight)",
            "fork",
            "all_reduce by max of 4 float32 on rank 1",
        ),
        ("torch_xla.sync(wait=True); xm.rendezvous('x')", "fork", "rank 1 for rank 0 in a barrier"),
    ],
)
@pytest.mark.sampled(2)
def test_trouble_in_one_rank_is_reported_and_ends_them_all(tmp_path, trouble, method, report):
    program = TROUBLE.format(trouble=trouble, method=method)
    options = torchrun(2) if method == "torchrun" else ()
    with Script(tmp_path, program, options, CPU_NUM_DEVICES="2") as script:
        script.wait_for_line("TROUBLE")
        assert script.finish(seconds=60) == 1
        assert report in script.output


@pytest.mark.sweep
def test_a_rank_killed_on_one_node_ends_the_other_node(tmp_path):
    program, shared = TROUBLE.format(trouble=KILL, method=""), [*torchrun(1), "--nnodes=2"]
    with (
        Script(tmp_path / "first", program, [*shared, "--node-rank=0"]) as first,
        Script(tmp_path / "second", program, [*shared, "--node-rank=1"]) as second,
    ):
        second.wait_for_line("TROUBLE")
        assert (first.finish(seconds=60), second.finish(seconds=10)) == (1, 1)
        assert "Signal 9 (SIGKILL) received" in second.output
        assert "rank 1 does not answer" in first.output


def test_the_ranks_end_when_their_launcher_is_killed(tmp_path):
    program = TROUBLE.format(trouble="time.sleep(600)", method="fork")
    with Script(tmp_path, program, CPU_NUM_DEVICES="2") as script:
        script.wait_for_line("TROUBLE")
        assert len(script.survivors()) >= 3
        script.process.kill()
        assert script.finish(seconds=60) == -signal.SIGKILL


def test_ranks_may_end_at_different_times_and_with_work_pending(tmp_path):
    program = """
        import time, torch, torch_xla.core.xla_model as xm
        import torch_xla.distributed.xla_multiprocessing as xmp

        def main(rank):
            total = xm.all_reduce("sum", torch.ones((), device="xla"))
            if rank == 1:
                total.item()
                time.sleep(1)
                print("alone", (total * 3).item())

        xmp.spawn(main, nprocs=2, start_method="fork")
    """
    with Script(tmp_path, program, CPU_NUM_DEVICES="3") as script:
        assert script.finish() == 0, script.output
        assert "alone 6.0" in script.output


def test_a_read_by_one_process_of_an_spmd_job_fails_soon(tmp_path):
    program = """
        import torch, torch_xla, torch_xla.runtime as xr, torch_xla.distributed.spmd as xs

        xr.use_spmd()
        x = xs.mark_sharding(torch.arange(8.0).to("xla"), xs.get_1d_mesh(), (0,))
        for step in range(4):
            total = x.sum()
            x += total
            torch_xla.sync()
            if step == 2 and xr.process_index() == 0:
                print(x.cpu())
        print(total.item())
    """
    with Script(tmp_path, program, torchrun(2), CPU_NUM_DEVICES="1") as script:
        assert script.finish(seconds=120) == 1
        assert "not under `if rank == 0`" in script.output


@pytest.mark.sweep
def test_a_script_that_uses_the_device_at_import_does_not_train_alone(tmp_path):
    program = """
        import torch_xla
        device = torch_xla.device()

        def main(rank):
            print("TRAINING")

        if __name__ == "__main__":
            torch_xla.launch(main)
    """
    with Script(tmp_path, program, CPU_NUM_DEVICES="2") as script:
        assert script.finish() == 1
        assert "uses the xla device while it is imported" in script.output
        assert "TRAINING" not in script.output


@pytest.fixture
def one_cpu_device(monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "cpu")
    monkeypatch.delenv("CPU_NUM_DEVICES", raising=False)


def test_one_device_needs_no_other_process(one_cpu_device, monkeypatch):
    calls = []
    torch_xlaplugin.launch(lambda *args: calls.append((os.getpid(), *args)), args=("a",))
    monkeypatch.setenv("CPU_NUM_DEVICES", "2")
    torch_xlaplugin.launch(calls.append, debug_single_process=True)
    assert calls == [(os.getpid(), 0, "a"), 0]


def test_a_launch_that_cannot_work_is_refused(one_cpu_device, monkeypatch):
    with pytest.raises(ValueError, match="set CPU_NUM_DEVICES=2"):
        xmp.spawn(print, nprocs=2)
    for text, message in (("two", "not a whole number"), ("0", "at least 1"), ("999", "limit")):
        monkeypatch.setenv("CPU_NUM_DEVICES", text)
        with pytest.raises(ValueError, match=f"CPU_NUM_DEVICES=.*{message}"):
            xmp.spawn(print)
    monkeypatch.setenv("CPU_NUM_DEVICES", "2")
    with pytest.raises(RuntimeError, match="its forks cannot"):
        xmp.spawn(print, start_method="fork")


def test_a_rank_outside_its_job_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert world._from_environment().size == 1
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(ValueError, match="RANK=2 is outside a job of WORLD_SIZE=2"):
        world._from_environment()
