"""Which back ends, GPUs and TPU chips a process asks JAX for."""

import types

import jax
import pytest
from support import run_python

from torch_xlaplugin._distributed import launcher
from torch_xlaplugin._runtime import chips
from torch_xlaplugin._runtime.chips import GpuView

# A back end that records its starts.
_BACK_ENDS = """
    import jax, torch, torch_xlaplugin as xla
    from jax._src import xla_bridge

    started = []

    def other():
        started.append("other")
        raise RuntimeError("There is none.")

    xla_bridge.register_backend_factory("other", other, priority=-1)
"""


@pytest.mark.parametrize(("platform", "started"), [("cpu", []), ("", ["other"])])
@pytest.mark.sampled(1)
def test_only_the_chosen_back_end_starts_and_with_one_gpu(platform, started):
    program = f"""{_BACK_ENDS}
    xla.device()
    print(started, xla_bridge._options_from_jax_configs("cuda")["visible_devices"])
    """
    run = run_python(program, PJRT_DEVICE=platform, JAX_PLATFORMS="")
    assert (run.stdout, run.stderr) == (f"{started} [0]\n", "")


def test_spmd_opens_the_other_gpus_and_keeps_the_tensors():
    """CPU devices play the GPUs: JAX gets two of them once it is told to show all."""
    program = """
        import jax, torch, torch_xlaplugin as xla
        import torch_xlaplugin.distributed.spmd as xs
        from jax._src import xla_bridge
        from torch_xlaplugin._runtime import client

        def make_client():
            count = 2 if jax.config.values["jax_cuda_visible_devices"] == "all" else 1
            return xla_bridge.xla_client.make_cpu_client(num_devices=count)

        xla_bridge.register_backend_factory("cpu", make_client)
        client.platforms.CPU.visible_devices = lambda: 2
        x = torch.arange(4.0).to("xla") + 1
        xla.sync()
        print(len(client.devices()), xla.runtime.global_runtime_device_count())
        mesh = xs.get_1d_mesh("all")
        xla.runtime.use_spmd()
        xs.mark_sharding(x, mesh, ("all",))
        print(len(client.devices()), (x * 2).tolist())
    """
    assert run_python(program, PJRT_DEVICE="CPU").stdout == "1 2\n2 [2.0, 4.0, 6.0, 8.0]\n"


@pytest.mark.parametrize(
    ("views", "local_ranks", "spmd", "expected"),
    [
        ([("a", ""), ("a", "")], [0, 1], False, [[0], [1]]),
        ([("a", ""), ("b", ""), ("a", ""), ("b", "")], [""] * 4, False, [[0], [0], [1], [1]]),
        ([("a", "4,6"), ("a", "4,6")], [0, 1], False, [[0], [1]]),
        # Slurm gives each rank its own list, or the same list in a cgroup of its own.
        ([("a", "2"), ("a", "GPU-8f3c")], [0, 1], False, [[0], [0]]),
        ([("a", "0"), ("a", "0")], [0, 1], False, [[0], [0]]),
        ([("a", ""), ("b", "")], [0, 0], False, [[0], [0]]),
        ([("a", ""), ("b", "")], [0, 0], True, [None, None]),
        ([("a", "0,1"), ("a", "2,3")], [0, 1], True, [None, None]),
        ([("a", ""), ("a", "")], [0, 1], True, [[0], [1]]),
    ],
)
def test_each_rank_takes_its_own_gpu(monkeypatch, views, local_ranks, spmd, expected):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    for rank, local_rank in enumerate(local_ranks):
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        assert chips.gpus_of(rank, [GpuView(*view) for view in views], spmd) == expected[rank]


def pretend_tpu(monkeypatch, places, hosts=1):
    monkeypatch.setenv("PJRT_DEVICE", "tpu")
    monkeypatch.setattr(launcher, "_probe", lambda platform: ("tpu", hosts, places))


@pytest.mark.parametrize(("rows", "cores"), [(2, 1), (2, 2), (4, 1)])
def test_launch_gives_each_tpu_chip_a_process(monkeypatch, rows, cores):
    pretend_tpu(monkeypatch, [[x, y, 0] for y in range(rows) for x in range(2)] * cores)
    started = []

    def start_processes(function, args, count, **options):
        started.extend(args[2])
        assert count == len(started)
        return types.SimpleNamespace(join=lambda **_: True, processes=[])

    monkeypatch.setattr(launcher.torch.multiprocessing, "start_processes", start_processes)
    launcher.launch(print)
    ports = [variables["TPU_PROCESS_PORT"] for variables in started]
    assert len(set(ports)) == 2 * rows
    for rank, variables in enumerate(started):
        assert variables["TPU_VISIBLE_CHIPS"] == variables["CLOUD_TPU_TASK_ID"] == str(rank)
        assert variables["TPU_PROCESS_BOUNDS"] == f"2,{rows},1"
        assert variables["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"
        assert variables["TPU_PROCESS_ADDRESSES"].split(",") == [f"localhost:{p}" for p in ports]
        assert variables["WORLD_SIZE"] == str(2 * rows)


def test_a_tpu_launch_that_cannot_work_is_refused(monkeypatch):
    places = [[x, y, 0] for x in range(2) for y in range(2)]
    pretend_tpu(monkeypatch, places)
    with pytest.raises(ValueError, match="nprocs is 1 or 4, not 3"):
        launcher.spawn(print, (), 3, "spawn")
    pretend_tpu(monkeypatch, places, hosts=2)
    with pytest.raises(NotImplementedError, match="this slice has 2"):
        launcher.launch(print)


def test_the_probe_describes_this_machines_devices():
    assert launcher._probe("cpu") == ["cpu", 1, [[device.id] for device in jax.devices("cpu")]]
