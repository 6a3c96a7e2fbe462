"""The "xla" backend of torch.distributed, and its init method "xla://".

A collective of xla tensors is recorded, so its Work is already complete. CPU tensors, which carry
torch's objects and checkpoint plans, go to Gloo.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from torch_xlaplugin._distributed import collectives, hosts
from torch_xlaplugin._runtime import client, peers, world

Tensors = list[torch.Tensor]

_REDUCTIONS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "sum",
    dist.ReduceOp.PRODUCT: "mul",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}

_initializations = itertools.count()


def _done(result: Any) -> dist.Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def _collective(method: Callable[..., Any]) -> Callable[..., dist.Work]:
    """Sends CPU tensors to Gloo, and the rest to `method`, which writes to its first argument."""

    @functools.wraps(method)
    def by_device(self: "ProcessGroupXla", *args: Any, **kwargs: Any) -> dist.Work:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if tensors and all(tensor.is_cpu for tensor in tensors):
            collectives.start_pending()
            peers.begun[self._members] += not method.__name__.startswith(("send", "recv"))
            return getattr(self._gloo, method.__name__)(*args, **kwargs)
        with torch.no_grad():
            method(self, *args, **kwargs)
        return _done([leaf for leaf in tree_leaves(args[0]) if isinstance(leaf, torch.Tensor)])

    return torch.compiler.disable(by_device)


def _rows(tensors: Sequence[torch.Tensor], width: int) -> torch.Tensor:
    return torch.stack([F.pad(t.reshape(-1), (0, width - t.numel())) for t in tensors])


def _fill(tensors: Sequence[torch.Tensor], rows: Any) -> None:
    for tensor, row in zip(tensors, rows, strict=True):
        tensor.copy_(row[: tensor.numel()].view(tensor.shape))


def _widest(tensors: Sequence[torch.Tensor]) -> int:
    return max(tensor.numel() for tensor in tensors)


class ProcessGroupXla(dist.ProcessGroup):
    """The process group of `init_process_group("xla")`. Use it through `torch.distributed`."""

    def __init__(self, options: Any, backend_options: Any = None) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self._options = options
        self._name = options.group_id
        self._members = tuple(options.global_ranks_in_group or range(options.group_size))
        if not options.global_ranks_in_group:
            peers.adopt(options.store, options.group_rank, options.group_size)
        me = world.current()
        if self._members[options.group_rank] != me.rank or max(self._members) >= me.size:
            raise ValueError(
                f"This process is rank {me.rank} of {me.size} to the xla device, but rank "
                f"{options.group_rank} of {options.group_size} to torch.distributed. Start the job "
                "with launch or torchrun, or call init_process_group before the device is used."
            )
        client.device()

    @functools.cached_property
    def _gloo(self) -> dist.ProcessGroup:
        store, rank, size = self._options.store, self.rank(), self.size()
        group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
        backend = dist.ProcessGroupGloo(store, rank, size, self._options.timeout)
        group._register_backend(torch.device("cpu"), kind, backend)
        return group

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("xla"), torch.device("cpu")]

    # What torch asks of a backend when `init_process_group` is given a `device_id`.
    supports_splitting = supports_coalescing = False

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type == "xla" else self._gloo._get_backend(device)

    def eager_connect_single_device(self, device: torch.device) -> None:
        pass

    def getBackendName(self) -> str:  # noqa: N802 (torch's name)
        return "xla"

    def getGroupName(self) -> str:  # noqa: N802 (torch's name)
        return self._name

    def _reduction(self, opts: Any) -> tuple[str, bool]:
        """Returns the reduction's name, and whether to divide the result by the group size."""
        op = getattr(opts, "reduceOp", opts) or dist.ReduceOp.SUM
        kind = getattr(op, "op", op)
        if kind not in _REDUCTIONS:
            raise NotImplementedError(f"The xla process group has no {kind}.")
        return _REDUCTIONS[kind], kind == dist.ReduceOp.AVG

    def _reduce(self, tensors: Tensors, opts: Any) -> None:
        reduction, is_mean = self._reduction(opts)
        collectives.all_reduce_(reduction, tensors, self._members)
        for tensor in tensors if is_mean else ():
            tensor.div_(self.size())

    def _reduce_rows(self, rows: torch.Tensor, opts: Any) -> torch.Tensor:
        reduction, is_mean = self._reduction(opts)
        row = collectives.apply(f"reduce_scatter:{reduction}", rows, self._members)
        return row / self.size() if is_mean else row

    def _gather(self, tensor: torch.Tensor, width: int) -> torch.Tensor:
        return collectives.apply("all_gather", _rows([tensor], width)[0], self._members)

    def _check_parts(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        if whole.numel() != part.numel() * self.size():
            raise ValueError(
                f"A tensor of shape {list(whole.shape)} is not {self.size()} parts of shape "
                f"{list(part.shape)}, one for each rank."
            )

    def _exchange(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        """All-to-all of uneven parts, padded to a size that the ranks agree on through the host."""
        widths = hosts.rendezvous("all_to_all", str(_widest(inputs)).encode(), self._members)
        rows = _rows(inputs, max(map(int, widths)))
        _fill(outputs, collectives.apply("all_to_all", rows, self._members))

    # torch passes lists with an item for each device of the process, which here is one.
    @_collective
    def allreduce(self, tensors: Tensors, opts: Any = None) -> None:
        self._reduce(tree_leaves(tensors), opts)

    @_collective
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> None:
        self._reduce(tensors, opts)

    @_collective
    def reduce(self, tensors: Tensors, opts: Any) -> None:
        self._reduce(tensors if opts.rootRank == self.rank() else [tensors[0].clone()], opts)

    @_collective
    def broadcast(self, tensors: Tensors, opts: Any) -> None:
        collectives.broadcast_(tensors, self._members[opts.rootRank], self._members)

    @_collective
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> None:
        _fill(outputs[0], self._gather(inputs[0], _widest(outputs[0])))

    @_collective
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> None:
        rows = self._gather(inputs[0], inputs[0].numel())
        if opts.rootRank == self.rank():
            _fill(outputs[0], rows)

    @_collective
    def _allgather_base(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> None:
        self._check_parts(output, input)
        output.copy_(collectives.apply("all_gather", input, self._members).reshape(output.shape))

    @_collective
    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> None:
        for output, input in zip(outputs, inputs, strict=True):
            self._allgather_base(output, input)

    @_collective
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> None:
        _fill(outputs, [self._reduce_rows(_rows(inputs[0], _widest(inputs[0])), opts)])

    @_collective
    def _reduce_scatter_base(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> None:
        self._check_parts(input, output)
        output.copy_(self._reduce_rows(input.reshape(self.size(), *output.shape), opts))

    @_collective
    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> None:
        for output, input in zip(outputs, inputs, strict=True):
            self._reduce_scatter_base(output, input, opts)

    @_collective
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> None:
        parts = inputs[0] if opts.rootRank == self.rank() else outputs * self.size()
        rows = collectives.apply("all_to_all", _rows(parts, outputs[0].numel()), self._members)
        _fill(outputs, [rows[opts.rootRank]])

    @_collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> None:
        self._exchange(outputs, inputs)

    @_collective
    def alltoall_base(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any = None,
    ) -> None:
        def parts(tensor: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
            return tensor.split(sizes) if sizes else tensor.unflatten(0, (self.size(), -1)).unbind()

        if output_sizes or input_sizes:
            return self._exchange(parts(output, output_sizes), parts(input, input_sizes))
        rows = input.unflatten(0, (self.size(), -1))
        output.copy_(collectives.apply("all_to_all", rows, self._members).reshape(output.shape))

    # torch 2.13 and later call the methods above by these names.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    @_collective
    def send(self, tensors: Tensors, rank: int, tag: int) -> None:
        collectives.transfer(tensors, self._members[self.rank()], self._members[rank])

    @_collective
    def recv(self, tensors: Tensors, rank: int, tag: int) -> None:
        collectives.transfer(tensors, self._members[rank], self._members[self.rank()])

    @_collective
    def recv_anysource(self, tensors: Tensors, tag: int) -> None:
        raise NotImplementedError(
            "A step is compiled for the rank that it receives from. Give `src`."
        )

    def barrier(self, opts: Any = None) -> dist.Work:
        hosts.rendezvous("torch.distributed.barrier", b"", self._members)
        return _done([])


def in_order(
    theirs: Callable[..., list[dist.Work]], p2p_op_list: list[dist.P2POp]
) -> list[dist.Work]:
    """Sorts `batch_isend_irecv` by pair of ranks, then sender, so that all ranks agree on order."""
    ops = p2p_op_list if isinstance(p2p_op_list, list) else []
    is_valid = all(isinstance(op, dist.P2POp) for op in ops)
    if not (is_valid and any(op.tensor.device.type == "xla" for op in ops)):
        return theirs(p2p_op_list)

    def place(index: int) -> tuple[Any, ...]:
        op, me = ops[index], world.current().rank
        return sorted([me, op.peer]), me if op.op is dist.isend else op.peer, op.tag

    order = sorted(range(len(ops)), key=place)
    works = dict(zip(order, theirs([ops[index] for index in order]), strict=True))
    return [works[index] for index in sorted(works)]


def rendezvous(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
    store = dist.PrefixStore(f"groups/{next(_initializations)}", peers.store())
    yield store, world.current().rank, world.current().size
