"""Fully sharded data parallelism, as marks on a model."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_xlaplugin._distributed import marks
from torch_xlaplugin._distributed.mesh import Mesh, get_global_mesh
from torch_xlaplugin._distributed.spmd import mark_sharding

_AXIS = "fsdp"


def _dimension_to_split(shape: torch.Size, parts: int) -> int:
    """The first dimension among those that need the least padding, relative to their size."""
    return min(range(len(shape)), key=lambda dim: (-shape[dim] % parts) / max(shape[dim], 1))


class SpmdFullyShardedDataParallel(nn.Module):
    """Splits every parameter of `module` over the mesh's axis "fsdp", and outputs by batch.

    XLA gathers each weight where it is used, and scatters its gradient. The wrapper shares the
    module's tables of parameters and submodules, so their names and the state dict do not change.

    `shard_output(output, mesh)` marks an output in place of the default. Submodules that
    `auto_wrap_policy` picks are wrapped too, by `auto_wrapper_callable` if it is given.
    """

    module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        mesh: Mesh | None = None,
        shard_output: Callable[[Any, Mesh], None] | None = None,
        auto_wrap_policy: Callable[[nn.Module, bool, int], bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        if not (mesh := mesh or get_global_mesh()):
            raise ValueError("Full sharding needs a mesh. Pass one, or call set_global_mesh.")
        for axis in (_AXIS, extra_data_axis or _AXIS):
            if axis not in mesh.shape():
                raise ValueError(f"The mesh needs an axis {axis!r}, but has {dict(mesh.shape())}.")
        mesh._activate()
        super().__init__()
        self._mesh = mesh
        self._shard_output = shard_output
        self._batch_axes = (extra_data_axis, _AXIS) if extra_data_axis else (_AXIS,)
        object.__setattr__(self, "module", module)
        for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
            object.__setattr__(self, table, getattr(module, table))
        self.training = module.training

        if auto_wrap_policy:
            options: Any = {
                "mesh": mesh,
                "shard_output": shard_output,
                "extra_data_axis": extra_data_axis,
            }
            wrap = auto_wrapper_callable or SpmdFullyShardedDataParallel
            recursive_wrap(module, auto_wrap_policy, wrap, only_wrap_children=True, **options)
        for parameter in module.to("xla").parameters():
            if parameter.ndim and marks.marked_spec(parameter) is None:
                dim = _dimension_to_split(parameter.shape, mesh.shape()[_AXIS])
                spec = [_AXIS if d == dim else None for d in range(parameter.ndim)]
                mark_sharding(parameter, mesh, spec)

    def _by_batch(self, tensor: torch.Tensor) -> None:
        if tensor.ndim and tensor.device.type == "xla" and not isinstance(tensor, nn.Parameter):
            mark_sharding(tensor, self._mesh, [self._batch_axes] + [None] * (tensor.ndim - 1))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        if self._shard_output:
            self._shard_output(output, self._mesh)
        else:
            for leaf in tree_leaves(output):
                if isinstance(leaf, torch.Tensor):
                    self._by_batch(leaf)
        return output

    def train(self, mode: bool = True) -> "SpmdFullyShardedDataParallel":
        self.training = mode
        self.module.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "module" not in self.__dict__:
            raise AttributeError(name)  # While it is being unpickled.
        return getattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]


def recursive_wrap(
    module: nn.Module,
    auto_wrap_policy: Callable[[nn.Module, bool, int], bool],
    wrapper_cls: Callable[..., nn.Module],
    ignored_modules: Container[nn.Module] = (),
    ignored_params: Iterable[nn.Parameter] = (),
    only_wrap_children: bool = False,
    **kwargs: Any,
) -> tuple[nn.Module, int]:
    """Replaces each part that the policy picks with `wrapper_cls(part, **kwargs)`, leaves first.

    Returns the module or its wrapper, and the number of elements that are now inside wrappers.
    """
    ignored = set(ignored_params)

    def visit(part: nn.Module, only_children: bool) -> tuple[nn.Module, int]:
        size = sum(parameter.numel() for parameter in part.parameters() if parameter not in ignored)
        if isinstance(part, SpmdFullyShardedDataParallel):
            return part, size
        if part in ignored_modules or not (only_children or auto_wrap_policy(part, True, size)):
            return part, 0
        inside = 0
        for name, child in list(part.named_children()):
            wrapped, count = visit(child, False)
            setattr(part, name, wrapped)
            inside += count
        if only_children or not auto_wrap_policy(part, False, size - inside):
            return part, inside
        return wrapper_cls(part, **kwargs), size

    return visit(module, only_wrap_children)
