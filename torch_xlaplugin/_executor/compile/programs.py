"""Compiled programs by graph key, and which of a graph's scalars are constants."""

import functools
import gc
from collections import OrderedDict
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import torch
from jax.stages import Compiled, Lowered

from torch_xlaplugin._base import events, statistics, threads
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.compile import compiler, fitting, recompiles, targets
from torch_xlaplugin._executor.compile.fitting import Needs, needs_of
from torch_xlaplugin._executor.shapes.bucketing import DIRECT, Route
from torch_xlaplugin._lowering.ir import work
from torch_xlaplugin._lowering.ir.call import FLOAT, INT
from torch_xlaplugin._lowering.ir.printing import node_sites
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.platforms.cpu import denormals
from torch_xlaplugin._runtime import client

MAX_PROGRAMS = 512
_LARGE_BYTES = 1 << 24
_RESTART_NS = 250_000  # Several times what it costs to stop and start one of OpenMP's threads.
_MAPS_FOR_A_VALUE = 6  # More than any program was seen to take.

# Scalars that start to change one by one would each cost a compile. After this many, all vary.
_MAX_REVISIONS = 3


class RefusedError(Exception):
    """XLA could not compile or start a program. Any other error leaves its launch to be retried."""


class Program:
    """A graph compiled with some scalars as constants, for XLA to fold, and the rest as inputs."""

    def __init__(
        self,
        target: targets.Target,
        launch: _C.Launch,
        earlier: "Program | None",
        seen: np.ndarray | None,
        builds: compiler.Compiler,
    ) -> None:
        """`seen` has another launch's scalars. If it is given, the compile is in the background."""
        self.target = target
        self.graph = graph = target.graph
        self._bits = bits = launch.scalars
        varies = np.zeros(len(bits), bool) if seen is None else bits != seen
        varies[graph.varying] = True
        is_float = np.array([dtype == FLOAT for dtype in graph.scalars], bool)
        # A constant may round unlike an input, and a repeated run may find it already an input.
        if torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic:
            varies |= is_float
        self._revision: int = earlier._revision + 1 if earlier else 0
        if earlier:
            varies |= earlier._varies | (bits != earlier._bits) | (self._revision > _MAX_REVISIONS)
        self._varies: np.ndarray = varies
        self.fixed: np.ndarray = np.flatnonzero(~varies)
        self._fixed_bits = bits[self.fixed].tobytes()
        packs = (varies & is_float, FLOAT), (varies & ~is_float, INT)
        self._packs = [(np.flatnonzero(mask), dtype) for mask, dtype in packs if mask.any()]

        # These describe the launch that it was compiled for.
        self.constants = graph.constants(bits)
        self.sites = node_sites(graph.exact, launch.sites)
        self.change: recompiles.Change | None = None  # How it differs from the nearest earlier one.

        self.route = DIRECT

        self.runs = 0
        self.is_large = False  # Whether each run allocates much of the host's memory.
        is_long = launch.work_ns > _RESTART_NS * threads.count()
        self.needs_the_cores = is_long and client.platform().hardware.is_host
        self.executable: Compiled | None = None  # Set just before its first run.
        self._packed = [indices for indices, _ in self._packs]
        self.compiled = builds.start(target, self.constants, self._packed, seen is not None)
        self._unmerged: Compiled | None = None
        self._usual_temporaries = 0  # With nothing recomputed. Set by the first `fit`.

    @functools.cached_property
    def needs(self) -> Needs | None:
        return needs_of(self.compiled.result())

    @property
    def footprint(self) -> int | None:
        return sum(self.needs) if self.needs else None

    def prepare(self, executable: Compiled) -> None:
        """Precedes the first run. On the CPU, it has each run's memory kept for the next."""
        if client.platform().is_host and self.needs:
            fresh = (self.graph.values[v] for v in self.graph.outputs[len(self.graph.donated) :])
            sizes = list(map(work.bytes_of, fresh))
            _C.expect_working_memory(self.needs.temporaries, sizes)
            self.is_large = self.needs.allocated > _LARGE_BYTES
        self.executable = executable

    def _compile(self, builds: compiler.Compiler, target: targets.Target) -> Compiled:
        compiled = builds.start(target, self.constants, self._packed, False)
        compiler.wait_for(compiled, self.graph)
        if error := compiled.exception():
            raise RefusedError from error
        return compiled.result()

    def unmerged(self, builds: compiler.Compiler) -> Compiled:
        """For a run in which another rank sends the collectives one by one."""
        if not self._unmerged:
            # The others are already waiting for this run, so a signal may not put it off.
            target = self.target.changed(merges=())
            self._unmerged = builds.start(target, self.constants, self._packed, False).result()
        return self._unmerged

    def fit(self, room: int, builds: compiler.Compiler) -> fitting.Fit | None:
        """Recompiles it so that its temporaries take at most `room` bytes, if that can be done."""
        assert self.needs
        self._usual_temporaries = self._usual_temporaries or self.needs.temporaries
        build = functools.partial(self._compile, builds)
        usual, is_apart = self._usual_temporaries, not client.platform().hardware.is_host
        found = fitting.search(self.target, self.constants, usual, room, build, is_apart)
        if found and found.after <= room:
            self.target, self.compiled = found.target, Future()
            self.compiled.set_result(found.executable)
            del self.needs
            self._unmerged = None
            self.prepare(found.executable)
        return found

    def lower(self, guarded: bool = True) -> Lowered:
        return compiler.lower(self.target, self.constants, self._packed, guarded)

    def accepts(self, bits: np.ndarray) -> bool:
        return bits[self.fixed].tobytes() == self._fixed_bits

    def pack(self, bits: np.ndarray) -> list[np.ndarray]:
        return [bits[indices].view(dtype) for indices, dtype in self._packs]


Event = events.Event[Program]


def _count_maps() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def max_maps() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())


class ProgramCache:
    def __init__(self, builds: compiler.Compiler) -> None:
        self._compiler, self.recompiles = builds, recompiles.Recompiles()
        # The one that was used last comes last.
        self.entries: OrderedDict[tuple[bytes, targets.Request | None], Program] = OrderedDict()
        self._spare_maps = 0

    def _make_room(self, graph: RecordedGraph) -> None:
        """Each CPU kernel takes memory maps, and a process that has none left is aborted."""
        while len(self.entries) >= MAX_PROGRAMS:
            self.entries.popitem(last=False)
        wanted = _MAPS_FOR_A_VALUE * sum(len(node.call.results) for node in graph.nodes)
        # Counting takes milliseconds, so it waits until the estimates add up to something.
        self._spare_maps -= wanted
        if self._spare_maps >= 0:
            return
        limit = max_maps()
        while self.entries and _count_maps() + min(wanted, limit // 4) > limit * 3 // 4:
            for _ in range(1 + len(self.entries) // 8):
                self.entries.popitem(last=False)
            gc.collect()
        self._spare_maps = limit // 16

    def known(self, key: bytes) -> Program | None:
        """The program of a graph for this process's device. It may still be compiling."""
        return self.entries.get((key, None))

    def start(
        self,
        launch: _C.Launch,
        request: targets.Request | None,
        seen: np.ndarray | None = None,
        route: Route = DIRECT,
    ) -> Program:
        """Begins to compile, in place of any program that the graph or its bucket has."""
        bucket = route.bucket
        key, begun = ((bucket or launch).key, request), events.now()
        if earlier := self.entries.pop(key, None):
            target = earlier.target
        else:
            graph = bucket.graph if bucket else RecordedGraph(launch)
            target = targets.choose(graph, request, route.is_piece)
        self._make_room(target.graph)
        program = self.entries[key] = Program(target, launch, earlier, seen, self._compiler)
        program.route = route
        fixed = earlier.fixed.tolist() if earlier else []
        program.change = self.recompiles.note(
            program.graph.exact, program.sites, program.constants, fixed
        )
        if bucket and (change := program.change) and not earlier:
            bounds = ", ".join(f"{root.text} up to {root.extent}" for root in bucket.roots)
            cause = "padding has cost too much" if change.kind == "evicted" else change.text
            program.change = change._replace(text=f"{cause}; it gets a bucket for {bounds}")
        events.emit(events.Kind.GRAPH, begun, program=program)
        return program

    def find(
        self,
        launch: _C.Launch,
        bits: np.ndarray,
        request: targets.Request | None,
        route: Route = DIRECT,
    ) -> tuple[Program, Compiled]:
        """The program of a launch and its executable, compiled now if need be."""
        if client.platform().hardware.is_host and not _C.has_denormal_mode():
            denormals.set_threads(client.device())
        key = (route.bucket or launch).key, request
        program = self.entries.get(key)
        begun = None
        if program and program.accepts(bits):
            statistics.count("CachedCompile")
        else:
            begun = events.now()
            program = self.start(launch, request, route=route)
        self.entries.move_to_end(key)
        if program.executable:
            return program, program.executable
        try:
            compiler.wait_for(program.compiled, program.graph)
            executable = program.compiled.result()
        except Exception as error:
            if not program.compiled.done() or program.compiled.exception() is not error:
                raise
            del self.entries[key]
            raise RefusedError from error
        program.prepare(executable)
        if begun:
            events.emit(events.Kind.COMPILE, begun, program=program)
        return program, executable
