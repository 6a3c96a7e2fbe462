"""Processes that make up a job and run test functions, since a process's devices are fixed."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torch_xlaplugin
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._executor.shapes.routing import Router
from torch_xlaplugin.debug import metrics

SECONDS = 300

# These tests are about partitioning and messages, which LLVM's slow passes have no part in.
_QUICKLY = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=0"}

spmd = pytest.mark.job(processes=1, devices=4, spmd=True)
spmd_of_six = pytest.mark.job(processes=1, devices=6, spmd=True)
spmd_of_two_processes = pytest.mark.job(processes=2, devices=2, spmd=True)
two_ranks = pytest.mark.job(processes=2, devices=1, spmd=False)
four_ranks = pytest.mark.job(processes=4, devices=1, spmd=False)


def _enter(environment, spmd):
    os.environ.update(environment)
    if spmd:
        torch_xlaplugin.runtime.use_spmd()
    dist.init_process_group("xla", init_method="xla://")


def _run(function, arguments):
    torch_xlaplugin.sync(wait=True)
    metrics.clear_all()
    torch.manual_seed(0)
    # An earlier test's step would count as this one's at another size.
    executor.router = Router()
    try:
        function(**arguments)
    except pytest.fail.Exception as failure:
        raise AssertionError(str(failure)) from failure
    torch_xlaplugin.sync(wait=True)


class Job:
    def __init__(self, processes, devices, spmd):
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        self._store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
        shared = _QUICKLY | {
            "PJRT_DEVICE": "CPU",
            "CPU_NUM_DEVICES": str(devices),
            "WORLD_SIZE": str(processes),
            "LOCAL_WORLD_SIZE": str(processes),
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        spawn = multiprocessing.get_context("spawn")
        self._pools = [
            ProcessPoolExecutor(1, spawn, _enter, (shared | {"RANK": r, "LOCAL_RANK": r}, spmd))
            for r in map(str, range(processes))
        ]

    def __len__(self):
        return len(self._pools)

    def run(self, function, arguments):
        """Calls `function` in every process, and raises the first failure."""
        calls = [pool.submit(_run, function, arguments) for pool in self._pools]
        done, stuck = wait(calls, SECONDS, FIRST_EXCEPTION)
        for call in done:
            call.result()
        if stuck:
            raise TimeoutError(f"Some process was still at work after {SECONDS} s")

    def kill(self):
        for pool in self._pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()


def torchrun(processes):
    """Its options, for a job on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    return [f"--nproc-per-node={processes}", f"--master-addr={host}", f"--master-port={port}"]


class Script:
    """A program with a badge in its environment, by which all that it starts can be found."""

    def __init__(self, folder, program, torchrun=(), **environment):
        folder.mkdir(exist_ok=True)
        path = folder / "a script.py"
        path.write_text(textwrap.dedent(program))
        command = [sys.executable, str(path)]
        if torchrun:
            command[1:1] = ["-m", "torch.distributed.run", *torchrun]
        self._log = folder / "log"
        self._badge = f"SCRIPT_FOLDER={folder}"
        helpers = map(str, Path(__file__).parents[:2])
        paths = os.pathsep.join(filter(None, [*helpers, os.environ.get("PYTHONPATH")]))
        environment |= {"PJRT_DEVICE": "CPU", "PYTHONPATH": paths, "SCRIPT_FOLDER": str(folder)}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=os.environ | _QUICKLY | environment, stdout=log, stderr=log
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for pid in self.survivors():
            os.kill(pid, signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def survivors(self):
        def is_ours(process):
            try:
                return self._badge.encode() in (process / "environ").read_bytes().split(b"\0")
            except OSError:
                return False

        return [int(p.name) for p in Path("/proc").glob("[0-9]*") if is_ours(p)]

    def wait_until(self, condition, seconds=SECONDS):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def wait_for_line(self, line):
        self.wait_until(lambda: line in self.output or self.process.poll() is not None)
        assert line in self.output, self.output

    def finish(self, seconds=SECONDS):
        """The exit status, once the program and all that it started have ended."""
        self.wait_until(lambda: self.process.poll() is not None and not self.survivors(), seconds)
        return self.process.returncode
