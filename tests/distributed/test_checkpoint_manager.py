import os
import re
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from jobs import Script, spmd_of_two_processes, torchrun, two_ranks
from support import XLA, assert_close
from torch.distributed.checkpoint import filesystem

import torch_xlaplugin.distributed.spmd as xs
from torch_xlaplugin.experimental.distributed_checkpoint import CheckpointManager

EXAMPLE = Path(__file__).parents[2] / "examples" / "llama_parallel.py"


def manager_of(folder, interval=1, **options):
    return CheckpointManager(folder / "a b", interval, chkpt_on_preemption=False, **options)


def restored(manager, step, like):
    manager.restore(step, state := {"x": torch.empty_like(like), "more": {"epoch": None}})
    return state["x"], state["more"]["epoch"]


def check_saves_while_training_goes_on(manager, x):
    for step in range(1, 8):
        assert manager.save_async(step, {"x": x.add_(1), "more": {"epoch": step}}) == (
            step % 2 == 0
        )
    manager.join()
    assert manager.all_steps() == [4, 6]
    assert_close(restored(manager, 4, x), (x - 3, 4))


def test_it_keeps_the_latest_of_every_so_many_steps(tmp_path):
    manager = manager_of(tmp_path, 2, max_to_keep=2)
    check_saves_while_training_goes_on(manager, torch.arange(3.0).to(XLA))
    with pytest.raises(FileNotFoundError, match=r"steps \[4, 6\], and not of 2"):
        manager.restore(2, {})


@spmd_of_two_processes
def test_each_process_saves_its_shards(tmp_path):
    x = torch.arange(14.0).view(7, 2).to(XLA)
    xs.mark_sharding(x, xs.get_1d_mesh("rows"), ("rows", None))
    check_saves_while_training_goes_on(manager_of(tmp_path, 2, max_to_keep=2), x)


@pytest.mark.parametrize("step", [1, 2], ids=["again", "next"])
def test_a_save_that_stops_halfway_leaves_the_last_one_whole(tmp_path, step):
    manager, x = manager_of(tmp_path, max_to_keep=1), torch.ones(3).to(XLA)
    manager.save(1, {"x": x, "more": {"epoch": 1}})
    full = mock.patch.object(filesystem._FileSystemWriter, "finish", side_effect=OSError("full"))
    with full, pytest.raises(BaseException, match="full"):
        manager.save(step, {"x": x + 1, "more": {"epoch": 2}})
    assert manager.all_steps() == [1]
    assert_close(restored(manager, 1, x), (x, 1))
    manager.save(3, {"x": x})
    assert [path.name for path in manager.base_path.iterdir()] == ["3"]


@two_ranks
def test_sigterm_to_one_rank_makes_all_save_and_then_reaches_them(tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(manager.all_steps()))
    manager, x = CheckpointManager(tmp_path, 100), torch.ones(2).to(XLA)
    for step in range(1, 5):
        if (dist.get_rank(), step) == (1, 3):
            os.kill(os.getpid(), signal.SIGTERM)
        manager.save(step, {"x": x})
    signal.signal(signal.SIGTERM, before)
    assert seen == [[3]]


@pytest.mark.sweep
def test_two_hosts_train_lose_a_rank_and_resume(tmp_path):
    options = ["--size=tiny", "--steps=7", "--save-every=3", f"--folder={tmp_path}/saved"]
    program = f"""
        import os, runpy, signal, sys, time, torch_xlaplugin
        from torch_xlaplugin.experimental.distributed_checkpoint import CheckpointManager

        def should_save(self, step, theirs=CheckpointManager.should_save):
            if step == 5 and os.environ["DIES"]:
                self.join()
                print("TROUBLE", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            return theirs(self, step)

        CheckpointManager.should_save = should_save
        sys.argv[1:] = {options}
        runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
    """
    cache, outputs = {"XLA_PERSISTENT_CACHE_PATH": str(tmp_path / "cache")}, []
    for dies, status in ("yes", 1), ("", 0):
        shared = [*torchrun(1), "--nnodes=2"]
        with (
            Script(tmp_path / "0", program, [*shared, "--node-rank=0"], DIES="", **cache) as first,
            Script(
                tmp_path / "1", program, [*shared, "--node-rank=1"], DIES=dies, **cache
            ) as second,
        ):
            second.wait_for_line("TROUBLE" if dies else "")
            assert (second.finish(), first.finish(seconds=60)) == (status, status), first.output
            outputs.append(dict(re.findall(r"step (\d): loss ([\d.]+)", first.output)))
    before, after = outputs
    assert (list(after), after["4"]) == (["4", "5", "6", "7"], before["4"])
    assert float(after["7"]) < float(before["1"])
