"""torch_xla's FSDP and ZeRO, with a process for each device, on top of torch's own."""

import glob
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, optim
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from torch_xlaplugin._base import files
from torch_xlaplugin._distributed import collectives
from torch_xlaplugin._distributed.full_sharding import recursive_wrap
from torch_xlaplugin._torch.optimizers.groups import gradients, parameters

_INNER = "_fsdp_wrapped_module"

# They tune torch_xla's own implementation, and change no value.
_HINTS = frozenset(
    {
        *("flatten_parameters", "execute_sharding_on_init", "shard_param_on_dim_0"),
        *("optimization_barrier_in_forward", "optimization_barrier_in_backward"),
        *("mark_step_on_finalization", "disable_reshard_on_root", "coalesce_all_gather_ops"),
        *("pin_layout_in_collective_ops", "reduce_scatter_bucket_size_mb", "pin_layout"),
        *("_shard_size_multiple", "_use_xla_patched_linear", "lazy_init"),
    }
)


def _everyone() -> dist.ProcessGroup:
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    assert dist.group.WORLD
    return dist.group.WORLD


def _to_shards(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state |= {
        k: x.to_local() for k, x in state.items() if k.startswith(prefix) and isinstance(x, DTensor)
    }


def _from_shards(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name, param in module.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(param, DTensor) and name in state and not isinstance(state[name], DTensor):
            if state[name].shape != param.to_local().shape:
                raise ValueError(
                    f"{name} needs this rank's shard, of shape {list(param.to_local().shape)}, "
                    f"but got {list(state[name].shape)}. Load whole weights before wrapping."
                )
            state[name] = DTensor(state[name].to(param.device), param._spec, requires_grad=False)


class XlaFullyShardedDataParallel(nn.Module):
    """`fully_shard` over all the ranks. Gradients are averaged, so step with `optimizer.step()`.

    Its state dict holds this rank's rows of each parameter.
    """

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        *,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        auto_wrap_policy: Callable[[nn.Module, bool, int], bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        **hints: Any,
    ) -> None:
        if unknown := sorted(
            name for name, value in hints.items() if name not in _HINTS and value is not None
        ):
            raise NotImplementedError(
                f"XlaFullyShardedDataParallel does not take {unknown}. Use fully_shard."
            )
        super().__init__()
        if auto_wrap_policy:
            options: Any = {
                "reshard_after_forward": reshard_after_forward,
                "compute_dtype": compute_dtype,
                "buffer_dtype": buffer_dtype,
                "fp32_reduce_scatter": fp32_reduce_scatter,
            }
            wrap = auto_wrapper_callable or XlaFullyShardedDataParallel
            recursive_wrap(module, auto_wrap_policy, wrap, only_wrap_children=True, **options)
        for buffer in module.buffers():
            if buffer.is_floating_point() and (dtype := buffer_dtype or compute_dtype):
                buffer.data = buffer.to(dtype)
        precision = fsdp.MixedPrecisionPolicy(
            compute_dtype, torch.float32 if fp32_reduce_scatter else None
        )
        mesh = DeviceMesh.from_group(_everyone(), "xla")
        fsdp.fully_shard(
            module, mesh=mesh, reshard_after_forward=reshard_after_forward, mp_policy=precision
        )
        self.add_module(_INNER, module)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.register_state_dict_post_hook(_to_shards)
        self.register_load_state_dict_pre_hook(_from_shards)

    @property
    def module(self) -> nn.Module:
        return self.get_submodule(_INNER)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__(_INNER), name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clips the gradients by their norm over all ranks, and returns that norm."""
        norm = nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def get_shard_metadata(self) -> dict[str, Any]:
        """What `consolidate_sharded_state_dicts` needs beside this rank's state dict."""
        names = [name for name, _ in self.named_parameters(remove_duplicate=False)]
        return {"rank": self.rank, "world_size": self.world_size, "sharded": names}


def consolidate_sharded_state_dicts(
    state_dict_list: Sequence[dict[str, Any]], shard_metadata: dict[str, Any]
) -> dict[str, Any]:
    """Joins the ranks' state dicts, in order, into the unwrapped model's. Buffers are rank 0's."""
    if len(state_dict_list) != (size := shard_metadata["world_size"]):
        raise ValueError(
            f"{size} ranks saved the model, but there are {len(state_dict_list)} state dicts."
        )
    whole = dict(state_dict_list[0])
    for name in whole.keys() & shard_metadata["sharded"]:
        whole[name] = torch.cat([state[name] for state in state_dict_list])
    return {name.replace(f"{_INNER}.", ""): value for name, value in whole.items()}


def consolidate_sharded_model_checkpoints(
    ckpt_prefix: str, ckpt_suffix: str = "*.pth", save_path: str = "", save_model: bool = True
) -> tuple[dict[str, Any], str | None]:
    """Joins the files that match, each with a "model" and its "shard_metadata".

    Returns the state dict, and the path of the file in which it is saved under the key "model".
    """
    path = save_path or f"{ckpt_prefix}_consolidated.pth"
    names = sorted(set(glob.glob(glob.escape(ckpt_prefix) + ckpt_suffix)) - {path})
    if not names:
        raise FileNotFoundError(f"No file matches {ckpt_prefix}{ckpt_suffix}.")
    shards = [torch.load(name, map_location="cpu") for name in names]
    shards.sort(key=lambda shard: shard["shard_metadata"]["rank"])
    whole = consolidate_sharded_state_dicts(
        [shard["model"] for shard in shards], shards[0]["shard_metadata"]
    )
    if save_model:
        with files.replacing(Path(path)) as file:
            torch.save({"model": whole}, file)
    return whole, path if save_model else None


class ZeroRedundancyOptimizer(optim.ZeroRedundancyOptimizer):
    """torch's ZeRO optimizer, whose step first averages the ranks' gradients and clips them."""

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: type[torch.optim.Optimizer],
        *,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        **defaults: Any,
    ) -> None:
        options = {name: value for name, value in defaults.items() if name not in _HINTS}
        super().__init__(params, optimizer_class, _everyone(), **options)
        self._max_norm = (1.0 if max_norm is None else max_norm) if grad_clipping else None

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        grads = gradients(self)
        collectives.all_reduce_("sum", grads, collectives.own_group(None))
        for grad in grads:
            grad /= collectives.size()
        if self._max_norm is not None:
            nn.utils.clip_grad_norm_(list(parameters(self)), self._max_norm)
        super().step(**kwargs)
        return loss
