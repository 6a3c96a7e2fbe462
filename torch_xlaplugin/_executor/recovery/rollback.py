"""Gives tensors their values back when the step that would overwrite them cannot start."""

import contextlib

import jax
import torch

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.compile.compiler import Compiler
from torch_xlaplugin._executor.recovery import out_of_memory
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph


def roll_back(launch: _C.Launch, error: Exception, builds: Compiler) -> None:
    """Restores what the launch would overwrite, except buffers that a failed start has taken."""
    graph = RecordedGraph(launch)
    # Other ranks may have sent their messages, so the token has to show the failure.
    taken = {~node.operands[0] for node in graph.collectives[:1]}
    with contextlib.suppress(torch.OutOfMemoryError):  # An upload failed, so no run has started.
        inputs = enumerate(launch.inputs() if graph.donated else ())
        taken |= {index for index, x in inputs if isinstance(x, jax.Array) and x.is_deleted()}
    launch.pad(None)
    wanted = launch.roll_back(taken)
    is_oom = isinstance(error, torch.OutOfMemoryError)
    kept = out_of_memory.results_before(graph, launch, wanted, builds) if is_oom else {}
    launch.resolve([kept.get(output) for output in range(len(graph.outputs))])
    for output in range(len(graph.outputs)):
        if output not in kept:
            launch.poison(output, error)
