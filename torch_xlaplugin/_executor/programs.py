"""Compiled programs by graph key, and which of a graph's scalars are constants."""

import functools
import gc
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jax.stages import Compiled, Lowered

from torch_xlaplugin._base import events, statistics
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor import compiler, partitioning, recompiles
from torch_xlaplugin._lowering.call import FLOAT, INT
from torch_xlaplugin._lowering.graph import Graph
from torch_xlaplugin._lowering.platforms.cpu import denormals
from torch_xlaplugin._lowering.printing import node_sites
from torch_xlaplugin._runtime import client

MAX_PROGRAMS = 512
_LARGE_BYTES = 1 << 24
_MAPS_FOR_A_VALUE = 6  # More than any program was seen to take.

# Scalars that start to change one by one would each cost a compile. After this many, all vary.
_MAX_REVISIONS = 3


class RefusedError(Exception):
    """XLA could not compile or start a program. Any other error leaves its launch to be retried."""


class Needs(NamedTuple):
    """The bytes of a run on each device. An output that takes an input's buffer counts as that."""

    arguments: int
    outputs: int
    temporaries: int

    @property
    def allocated(self) -> int:
        return self.outputs + self.temporaries


def needs_of(executable: Compiled) -> Needs | None:
    if not (memory := executable.memory_analysis()):
        return None
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Needs(memory.argument_size_in_bytes, outputs, memory.temp_size_in_bytes)


class Program:
    """A graph compiled with some scalars as constants, for XLA to fold, and the rest as inputs."""

    def __init__(
        self,
        target: partitioning.Target,
        launch: _C.Launch,
        earlier: "Program | None",
        seen: np.ndarray | None,
    ) -> None:
        """With `seen`, the scalars of some other launch, it is compiled in the background."""
        self.target = target
        self.graph = graph = target.graph
        self._bits = bits = launch.scalars
        varies = np.zeros(len(bits), bool) if seen is None else bits != seen
        varies[graph.varying] = True
        is_float = np.array([dtype == FLOAT for dtype in graph.scalars], bool)
        # XLA may round otherwise with a constant, and a second run would not start with them.
        if torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic:
            varies |= is_float
        self._revision: int = earlier._revision + 1 if earlier else 0
        if earlier:
            varies |= earlier._varies | (bits != earlier._bits) | (self._revision > _MAX_REVISIONS)
        self._varies: np.ndarray = varies
        self._fixed: np.ndarray = np.flatnonzero(~varies)
        self._fixed_bits = bits[self._fixed].tobytes()
        packs = (
            (np.flatnonzero(varies & is_float), FLOAT),
            (np.flatnonzero(varies & ~is_float), INT),
        )
        self._packs = [(indices, dtype) for indices, dtype in packs if len(indices)]

        # Of the launch that it was compiled for.
        self.constants = graph.constants(bits)
        self.sites = node_sites(graph, launch.sites)
        fixed = earlier._fixed.tolist() if earlier else []
        self.change = recompiles.note(graph, self.sites, self.constants, fixed)

        self.runs = 0
        self.executable: Compiled | None = None  # From its first run on.
        self.is_large = False  # Whether each run allocates much of the host's memory.
        packed = [indices for indices, _ in self._packs]
        self.compiled = compiler.start(target, self.constants, packed, seen is not None)

    @functools.cached_property
    def needs(self) -> Needs | None:
        return needs_of(self.compiled.result())

    @property
    def footprint(self) -> int | None:
        return sum(self.needs) if self.needs else None

    def prepare(self, executable: Compiled) -> None:
        """Comes before the first run. On the CPU, it has the memory of a run kept for the next."""
        if client.platform().is_host and self.needs:
            fresh = (self.graph.values[v] for v in self.graph.outputs[len(self.graph.donated) :])
            sizes = [x.size * x.dtype.itemsize for x in fresh]
            _C.expect_working_memory(self.needs.temporaries, sizes)
            self.is_large = self.needs.allocated > _LARGE_BYTES
        self.executable = executable

    def lower(self, guarded: bool = True) -> Lowered:
        return compiler.lower(self.target, self.constants, [i for i, _ in self._packs], guarded)

    def accepts(self, bits: np.ndarray) -> bool:
        return bits[self._fixed].tobytes() == self._fixed_bits

    def pack(self, bits: np.ndarray) -> list[np.ndarray]:
        return [bits[indices].view(dtype) for indices, dtype in self._packs]


Event = events.Event[Program]

_programs: OrderedDict[tuple[bytes, partitioning.Request | None], Program] = OrderedDict()
_spare_maps = 0


def _count_maps() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def _make_room(graph: Graph) -> None:
    """Each CPU kernel takes memory maps, and a process that has none left is aborted."""
    global _spare_maps
    while len(_programs) >= MAX_PROGRAMS:
        _programs.popitem(last=False)
    wanted = _MAPS_FOR_A_VALUE * sum(len(node.call.results) for node in graph.nodes)
    # Counting takes milliseconds, so it waits until the estimates add up to something.
    if (_spare_maps := _spare_maps - wanted) >= 0:
        return
    limit = max_maps()
    while _programs and _count_maps() + min(wanted, limit // 4) > limit * 3 // 4:
        for _ in range(1 + len(_programs) // 8):
            _programs.popitem(last=False)
        gc.collect()
    _spare_maps = limit // 16


def max_maps() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())


def known(key: bytes) -> Program | None:
    """Of a graph for this process's device. It may still be compiling."""
    return _programs.get((key, None))


def start(
    launch: _C.Launch, request: partitioning.Request | None, seen: np.ndarray | None = None
) -> Program:
    """Begins to compile, in place of any program that the graph has."""
    key, begun = (launch.key, request), events.now()
    earlier = _programs.pop(key, None)
    target = earlier.target if earlier else partitioning.choose(Graph(launch), request)
    _make_room(target.graph)
    program = _programs[key] = Program(target, launch, earlier, seen)
    events.emit(events.Kind.GRAPH, begun, program=program)
    return program


def find(
    launch: _C.Launch, bits: np.ndarray, request: partitioning.Request | None
) -> tuple[Program, Compiled]:
    """The program of a launch and its executable, compiled now if need be."""
    if client.platform().hardware.is_host and not _C.has_denormal_mode():
        denormals.set_threads(client.device())
    key = launch.key, request
    program = _programs.get(key)
    begun = None
    if program and program.accepts(bits):
        statistics.count("CachedCompile")
    else:
        begun = events.now()
        program = start(launch, request)
    _programs.move_to_end(key)
    if program.executable:
        return program, program.executable
    try:
        compiler.wait_for(program.compiled, program.graph)
        executable = program.compiled.result()
    except Exception as error:
        if not program.compiled.done() or program.compiled.exception() is not error:
            raise
        del _programs[key]
        raise RefusedError from error
    program.prepare(executable)
    if begun:
        events.emit(events.Kind.COMPILE, begun, program=program)
    return program, executable
