"""Which devices a program runs on, and where its inputs and outputs lie."""

import copy
import functools
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding
from jax.stages import Compiled, Lowered, Wrapped

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.compile import offloading, packed_buffers
from torch_xlaplugin._executor.compile.packed_buffers import Step
from torch_xlaplugin._lowering import numerics, selection
from torch_xlaplugin._lowering.ir import sharding
from torch_xlaplugin._lowering.ir.call import Scalars
from torch_xlaplugin._lowering.ir.graph import Budget, Graph
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.ir.sharding import Spec
from torch_xlaplugin._lowering.passes.recomputation import HOST_MEMORY
from torch_xlaplugin._lowering.spmd import collectives, constraints, merging, partitioner
from torch_xlaplugin._runtime import client, peers, placements, world
from torch_xlaplugin._runtime.messages import Message

# Each of these features would have a process wait for others that are busy with something else.
RANKS_OPTIONS: dict[str, Any] = {
    "xla_gpu_shard_autotuning": False,
    "xla_gpu_enable_nccl_comm_splitting": False,
}

_SHARDED_OPTIONS: dict[str, Any] = {
    # A process that finds the program on its disk would leave the others waiting for its share.
    "xla_gpu_shard_autotuning": False,
    # Devices that share a CPU's cores drift apart, and XLA would abort the process at 40 s.
    "xla_cpu_collective_call_warn_stuck_seconds": 120,
    "xla_cpu_collective_call_terminate_timeout_seconds": 600,
}

_COMMUNICATES = re.compile(r" (all-(reduce|gather|to-all)|reduce-scatter|collective-\w+)[-(]")


class Request(NamedTuple):
    """What an SPMD program depends on, besides its graph."""

    order: tuple[int, ...]
    inputs: tuple[Spec, ...]
    marks: tuple[tuple[int, Spec], ...]  # The outputs that have one, with their shardings.


def request(launch: _C.Launch, inputs: list[Any]) -> Request:
    """Describes the launch's shardings. It first moves `inputs` to the current mesh, in place."""
    specs: list[Spec] = [()] * len(inputs)
    for index, value in enumerate(inputs):
        if hasattr(value, "sharding"):
            if not placements.is_current(value.sharding):
                value = inputs[index] = placements.moved(value)
                launch.replace_input(index, value)
            specs[index] = placements.spec_of(value.sharding)
    marks = tuple(
        (output, mark.spec)
        for output, placement, shape in launch.placements()
        if (mark := placements.TABLE[placement]) and mark.shape == tuple(shape)
    )
    return Request(placements.order(), tuple(specs), marks)


def ranks_sharding(devices: Sequence[Any]) -> NamedSharding:
    """Each rank has a value of its own, which JAX is told is the same on all."""
    return NamedSharding(Mesh(np.array(devices), (collectives.AXIS,)), PartitionSpec())


class Target:
    """Where a program runs. Unless a subclass says otherwise, on this process's device alone."""

    options: Mapping[str, Any] = {}
    packing_plan: packed_buffers.Packing | None = None
    budget: Budget | None = None
    merges: Sequence[int] = ()  # How many collectives each of the first messages holds.

    def __init__(self, graph: RecordedGraph, devices: Sequence[Any]) -> None:
        self.graph = graph
        self._has_peers = world.current().size > 1
        self.host_state = offloading.host_state(graph)
        self._place(devices)

    def _place(self, devices: Sequence[Any]) -> None:
        self.devices = list(devices)
        self._sharding: jax.sharding.Sharding = make_single_device_sharding(devices[0])

    def on(self, devices: Sequence[Any]) -> "Target":
        """The same target on an equal number of other devices."""
        moved = copy.copy(self)
        moved._place(devices)
        return moved

    def changed(self, **attributes: Any) -> "Target":
        """The same target with another `budget`, or other `merges`."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def bind(self, scalars: Scalars) -> Graph:
        """The graph that the passes get."""
        graph = self.graph.bind(scalars, numbered=True)._replace(budget=self.budget)
        return merging.merge_collectives(graph) if self.merges else graph

    def _shardings(self, count: int, on_host: Container[int]) -> tuple[jax.sharding.Sharding, ...]:
        host = self._sharding.with_memory_kind(HOST_MEMORY) if on_host else self._sharding
        return tuple(host if index in on_host else self._sharding for index in range(count))

    def _jit(self, step: Step, packs: int) -> Wrapped:
        inputs: Any = self._sharding
        outputs: Any = self._sharding
        if state := self.host_state:
            step = state.wrap(step)
            inputs = self._shardings(len(self.graph.inputs) + packs, state.inputs)
            outputs = self._shardings(len(self.graph.outputs) + 1, state.outputs)
        # JAX pairs donated inputs with outputs of their shape in order, as the cut lists them.
        return jax.jit(
            self.packing_plan.wrap(step) if self.packing_plan else step,
            donate_argnums=(self.packing_plan or self.graph).donated,
            in_shardings=inputs,
            out_shardings=outputs,
            keep_unused=True,
        )

    def lower(self, step: Step, packs: Sequence[jax.ShapeDtypeStruct]) -> Lowered:
        inputs = self.packing_plan.specs if self.packing_plan else self.graph.inputs
        return numerics.lower(self._jit(step, len(packs)), [*inputs, *packs])

    def _relabelled(self, local: jax.Array, wanted: jax.sharding.Sharding) -> jax.Array:
        return local

    def place(self, launch: _C.Launch, inputs: list[Any]) -> list[Any]:
        """Gives each input the sharding and the memory that the program expects, for good."""
        on_host = self.host_state.inputs if self.host_state else ()
        for index, wanted in enumerate(self._shardings(len(inputs), on_host)):
            if isinstance(value := inputs[index], jax.Array) and value.sharding != wanted:
                local = value.addressable_data(0)
                if self.host_state and local.sharding.memory_kind != wanted.memory_kind:
                    kind = wanted.memory_kind or "device"
                    local = jax.device_put(local, local.sharding.with_memory_kind(kind))
                inputs[index] = self._relabelled(local, wanted)
                launch.replace_input(index, inputs[index])
        return inputs

    def arguments(self, launch: _C.Launch, inputs: list[Any]) -> list[Any]:
        """A failed input is run as zeros; what depends on it inherits its error afterwards."""
        inputs = self._filled(self.place(launch, inputs) if self._has_peers else inputs)
        return self.packing_plan.arguments(inputs, self.devices[0]) if self.packing_plan else inputs

    def _filled(self, inputs: list[Any]) -> list[Any]:
        return [
            np.zeros(spec.shape, spec.dtype) if value is None else value
            for value, spec in zip(inputs, self.graph.inputs, strict=True)
        ]

    def announce(self, executable: Compiled) -> bool:
        """Called just before each run. Checks that the other processes are in step.

        Returns False if they do not merge their collectives as this program does.
        """
        return True

    def start(self, executable: Compiled, arguments: list[Any]) -> Any:
        return executable(*arguments)


class Ranks(Target):
    """A program for this process's device, whose collectives meet those of the other ranks."""

    options = RANKS_OPTIONS

    def __init__(self, graph: RecordedGraph) -> None:
        super().__init__(graph, client.rank_devices())
        self._messages = [Message(*collectives.described(node)) for node in graph.exact.collectives]
        self.merges = merging.merges(graph.nodes)

    def _place(self, devices: Sequence[Any]) -> None:
        self.devices = list(devices)
        self._sharding = ranks_sharding(devices)

    def lower(self, step: Step, packs: Sequence[jax.ShapeDtypeStruct]) -> Lowered:
        return partitioner.lower(self._jit(step, len(packs)), [*self.graph.inputs, *packs])

    def _relabelled(self, local: jax.Array, wanted: jax.sharding.Sharding) -> jax.Array:
        return jax.make_array_from_single_device_arrays(local.shape, wanted, [local])

    def arguments(self, launch: _C.Launch, inputs: list[Any]) -> list[Any]:
        token = self.graph.collectives[0].operands[0]
        if inputs[~token] is None:
            raise RuntimeError(
                "An earlier step with collectives failed, so this rank is out of step with the "
                f"others, and the job has to be started again. {launch.input_errors()[~token]}"
            )
        return super().arguments(launch, inputs)

    def announce(self, executable: Compiled) -> bool:
        return peers.begin(self._messages, self.merges)

    def start(self, executable: Compiled, arguments: list[Any]) -> Any:
        """The CPU platform runs such a program within the call."""
        try:
            with peers.waiting_for_runs(0):
                return executable(*arguments)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise peers.explained(error)  # noqa: B904 (it may be the same)


class Sharded(Target):
    """XLA's partitioner spreads the program over all the devices."""

    options = _SHARDED_OPTIONS

    def __init__(self, graph: RecordedGraph, request: Request) -> None:
        super().__init__(graph, placements.mesh().devices.ravel().tolist())
        self._inputs = request.inputs
        self._communicates: bool | None = None
        marks = dict(request.marks)

        def wanted(output: int) -> Spec | None:
            """The output's mark, else its node's constraint, else the overwritten input's spec."""
            if output in marks:
                return marks[output]
            node = graph.exact.nodes[graph.makers[graph.outputs[output]]]
            if node.call.name == constraints.CONSTRAIN.name():
                return constraints.spec_of(node)
            return request.inputs[graph.donated[output]] if output < len(graph.donated) else None

        self._outputs = list(map(wanted, range(len(graph.outputs))))

    def _place(self, devices: Sequence[Any]) -> None:
        self.devices = list(devices)
        self._mesh = placements.mesh_of(devices)

    def _sharding_of(self, spec: Spec | None) -> NamedSharding | None:
        """None leaves the choice to XLA."""
        return None if spec is None else NamedSharding(self._mesh, sharding.partition_spec(spec))

    def lower(self, step: Step, packs: Sequence[jax.ShapeDtypeStruct]) -> Lowered:
        graph, factors = self.graph, placements.factors()
        specs = [*self._inputs, *[()] * len(packs)]
        logical = [*graph.inputs, *packs]

        def unpad(x: jax.Array, shape: tuple[int, ...], spec: Spec) -> jax.Array:
            if x.shape == shape:
                return x
            return sharding.constrained(lax.slice(x, [0] * x.ndim, shape), spec, factors)

        def pad(x: jax.Array, spec: Spec | None) -> jax.Array:
            if not spec or (stored := placements.padded(x.shape, spec)) == x.shape:
                return x
            edges = [(0, a - b) for a, b in zip(stored, x.shape, strict=True)]
            return jnp.pad(sharding.constrained(x, spec, factors), edges)

        @functools.wraps(step)
        def padded_step(*arguments: jax.Array) -> tuple[jax.Array, ...]:
            *outputs, status = step(*map(unpad, arguments, (a.shape for a in logical), specs))
            return *map(pad, outputs, self._outputs), status

        # A buffer can be reused only for shards of its own shape, and JAX pairs them by position.
        fits = all(specs[i] == spec for i, spec in zip(graph.donated, self._outputs, strict=False))
        jitted = jax.jit(
            padded_step,
            donate_argnums=graph.donated if fits else (),
            in_shardings=tuple(map(self._sharding_of, specs)),
            out_shardings=tuple(map(self._sharding_of, [*self._outputs, ()])),
            keep_unused=True,
        )
        stored = (
            jax.ShapeDtypeStruct(placements.padded(a.shape, spec), a.dtype)
            for a, spec in zip(logical, specs, strict=True)
        )
        marked = [
            (n.call.results[0], constraints.spec_of(n))
            for n in graph.exact.nodes
            if n.call.name == constraints.CONSTRAIN.name()
        ]
        batches = {
            x.shape[0]: spec[0]
            for x, spec in (*zip(logical, specs, strict=True), *marked)
            if spec and spec[0]
        }
        with selection.sharded(factors, batches):
            return partitioner.lower(jitted, stored, factors)

    def arguments(self, launch: _C.Launch, inputs: list[Any]) -> list[Any]:
        return self._filled(inputs)

    def announce(self, executable: Compiled) -> bool:
        if not self._has_peers:
            return True
        if self._communicates is None:
            communicates = bool(_COMMUNICATES.search(executable.as_text() or ""))
            # Also a wait, since Gloo gives the processes only 30 s to connect.
            if communicates and not peers.all_agree(self.graph.hash):
                raise RuntimeError(
                    "The processes of an SPMD job have recorded different steps. All must do the "
                    "same work, and read a tensor that is pending or sharded at the same point."
                )
            self._communicates = communicates
        if self._communicates:
            peers.keep_step(f"runs the program {self.graph.hash[:8]}")
            peers.begun[peers.everyone()] += 1
        return True


def choose(graph: RecordedGraph, request: Request | None, is_piece: bool = False) -> Target:
    if request:
        return Sharded(graph, request)
    if graph.collectives:
        return Ranks(graph)
    target = Target(graph, [client.device()])
    # The other pieces of a step would take a packed buffer apart after every run.
    if world.current().size == 1 and not (is_piece or target.host_state):
        target.packing_plan = packed_buffers.choose(graph)
    return target
