"""From a graph to an executable."""

import contextlib
import ctypes
import functools
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from torch_xlaplugin._base import settings, statistics
from torch_xlaplugin._base.console import complain
from torch_xlaplugin._executor import signals
from torch_xlaplugin._executor.compile import cache_keys, retries
from torch_xlaplugin._executor.compile.deferred_warning import DeferredWarning
from torch_xlaplugin._executor.compile.disk_cache import DiskCache
from torch_xlaplugin._executor.compile.targets import Target
from torch_xlaplugin._lowering import numerics, packing, selection
from torch_xlaplugin._lowering.ir.call import Scalars
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.passes import pipeline
from torch_xlaplugin._runtime import client, errors
from torch_xlaplugin._runtime.platforms.base import Options

_THREAD = "xla-compile"
_SECONDS_TO_STOP = 5
QUIET_SECONDS = 5
_MIN_NODES_TO_TRIM = 10


def name_of(graph: RecordedGraph) -> str:
    """What dumps and traces call the program, after a prefix "jit_"."""
    return f"step_{graph.hash[:8]}"


def lower(
    target: Target, constants: Scalars, packs: Sequence[np.ndarray], guarded: bool = True
) -> Lowered:
    """The program takes the graph's inputs, then one array for each pack of scalar indices.

    It gives the graph's outputs, then the status: a flag for each check, and at least one.
    """
    graph = target.graph

    def step(*arguments: jax.Array) -> tuple[jax.Array, ...]:
        false = numerics.keep_denormals() if guarded else False
        scalars = list(constants)
        for indices, pack in zip(packs, arguments[len(graph.inputs) :], strict=True):
            for index, scalar in zip(indices, packing.elements(pack), strict=True):
                scalars[index] = scalar
        passes = pipeline.PASSES if guarded else [pipeline.isolate_manual_sharding]
        bound = target.bind(scalars)
        outputs, failures = pipeline.emit(bound, pipeline.as_inputs(arguments), passes)
        return *outputs, jnp.stack(failures) | false if failures else jnp.stack([false])

    def program(*arguments: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(pipeline.whole_program.choose_early(arguments, step=step)(*arguments))

    program.__name__ = name_of(graph)
    specs = [jax.ShapeDtypeStruct((len(pack),), graph.scalars[pack[0]]) for pack in packs]
    with jax.enable_x64(True), selection.lowering_for(target.devices[0]):
        return target.lower(program, specs)


def _unless_set(ours: Options) -> dict[str, Any]:
    theirs = set(re.findall(r"--(\w+)", settings.text("XLA_FLAGS")))
    return {name: value for name, value in ours.items() if name not in theirs}


def options(target: Target) -> dict[str, Any]:
    """Our defaults, less those that the user has set."""
    platform = client.platform_of(target.devices[0])
    ours = platform.compile_options(len(target.devices), target.graph.deterministic)
    return _unless_set(ours) | {**target.options}


def is_dumping() -> bool:
    """XLA and our passes dump a program only while it is compiled."""
    return "--xla_dump_to" in settings.text("XLA_FLAGS") or bool(settings.text("XLA_DUMP_PASSES"))


class Compiler:
    def __init__(self, disk_cache: DiskCache) -> None:
        self.disk_cache = disk_cache
        self.running: set[Future[Compiled]] = set()
        self.warning = DeferredWarning()
        # Makes each executable. A dry run replaces it.
        self.builder: Callable[[Target, Scalars, Sequence[np.ndarray]], Compiled] = self.build

    def note_retry(self, retry: retries.Retry | None) -> None:
        """Counts and warns of a retried compile, even if its program came from the disk cache."""
        if retry:
            statistics.count("RetriedCompile")
            self.warning.set(
                f"XLA failed to compile a step in the usual way, and has compiled it with "
                f"{retry.remedy}. It may run more slowly. The counter RetriedCompile counts such "
                f"steps. The failure was {retry.cause}"
            )

    def _autotuning_options(self, target: Target) -> dict[str, Any]:
        """These stay out of the cache key. Saved results may name nondeterministic kernels."""
        if target.graph.deterministic:
            return {}
        return _unless_set(
            client.platform().autotuning_options(
                functools.partial(self.disk_cache.autotuning_folder, cache_keys.of_compiler()),
                self.disk_cache.is_readonly,
            )
        )

    def _load(self, key: str, target: Target) -> Compiled | None:
        payload = None if is_dumping() else self.disk_cache.load(key)
        if payload is None:
            return None
        try:
            serialized, in_tree, out_tree, retry = pickle.loads(payload)
            executable = serialize_executable.deserialize_and_load(
                serialized, in_tree, out_tree, client.device().client, target.devices
            )
        except jax.errors.JaxRuntimeError:
            return None
        self.note_retry(retry and retries.Retry(*retry))
        return executable

    def build(self, target: Target, constants: Scalars, packs: Sequence[np.ndarray]) -> Compiled:
        begun, chosen = time.perf_counter_ns(), options(target)
        lowered = functools.cache(lambda: lower(target, constants, packs))
        for key in cache_keys.to_try(target, constants, packs, chosen, lowered):
            if key and (executable := self._load(key, target)):
                statistics.count("PersistentCacheHit")
                statistics.sample("PersistentCacheLoadTime", time.perf_counter_ns() - begun)
                return executable
        statistics.count("PersistentCacheMiss")
        try:
            executable, retry = lowered().compile(chosen | self._autotuning_options(target)), None
        except Exception as failure:
            afresh = functools.partial(lower, target, constants, packs)
            executable, retry = retries.after(failure, client.platform(), afresh, chosen)
            self.note_retry(retry)
            if errors.is_out_of_memory(failure):  # The autotuner may have room another time.
                key = None
        if key:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # Not all can be serialized.
                entry = *serialize_executable.serialize(executable), retry and tuple(retry)
                self.disk_cache.store(key, pickle.dumps(entry))
        if len(target.graph.nodes) >= _MIN_NODES_TO_TRIM:
            # The compiler's threads free hundreds of megabytes, which malloc would keep for them.
            ctypes.CDLL(None).malloc_trim(0)
        statistics.sample("CompileTime", time.perf_counter_ns() - begun)
        statistics.count("UncachedCompile")
        return executable

    def start(
        self, target: Target, constants: Scalars, packs: Sequence[np.ndarray], in_background: bool
    ) -> Future[Compiled]:
        compiled: Future[Compiled] = Future()

        def run() -> None:
            try:
                with jax.enable_x64(True):
                    compiled.set_result(self.builder(target, constants, packs))
            except Exception as error:
                compiled.set_exception(error)
            except SystemExit:
                compiled.set_exception(RuntimeError("The process is exiting."))
            finally:
                self.running.discard(compiled)

        self.running.add(compiled)
        # Ctrl-C cannot interrupt a compile on the main thread, only the wait for one.
        main = threading.main_thread()
        if (in_background or threading.current_thread() is main) and main.is_alive():
            threading.Thread(target=run, name=_THREAD, daemon=True).start()
        else:
            run()
        return compiled


def _unless_stopping(report: Callable[[Any], object], raised: Any) -> None:
    """Silences a `SystemExit` that a destructor has swallowed. `stop_all` sends it again."""
    if raised.exc_type is not SystemExit or threading.current_thread().name != _THREAD:
        report(raised)


def stop_all() -> bool:
    """Stops compile threads at exit. Says whether one is left in XLA, which cannot be interrupted.

    Python would kill such threads wherever they are, and inside JAX's Python code that is a crash.
    """
    sys.unraisablehook = functools.partial(_unless_stopping, sys.unraisablehook)
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while left := [t.ident for t in threading.enumerate() if t.name == _THREAD and t.ident]:
        for ident in left:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(ident), ctypes.py_object(SystemExit)
            )
        time.sleep(0.02)
        frames = sys._current_frames()
        names = {frames[ident].f_code.co_name for ident in left if ident in frames}
        if names == {"backend_compile_and_load"} or time.monotonic() > deadline:
            return True
    return False


def wait_for(compiled: Future[Compiled], graph: RecordedGraph) -> None:
    """Tells a person at a terminal why the wait is long."""
    quiet_until = time.monotonic() + QUIET_SECONDS

    def is_done(seconds: float) -> bool:
        return compiled.done() or bool(wait([compiled], seconds).done)

    signals.wait(lambda seconds: is_done(seconds) or time.monotonic() > quiet_until)
    if not compiled.done() and sys.stderr.isatty():
        complain(
            f"compiling a step of {len(graph.nodes):,} operators for {client.platform().name}. "
            "Later steps and later runs will reuse it."
        )
    signals.wait(is_done)
