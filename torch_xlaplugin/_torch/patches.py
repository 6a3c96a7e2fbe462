"""Every change that this package makes to torch, each with its reason.

tests/torch/private_names.py lists the internals of torch that the package uses. Its one change to
Python's imports is the finder in `_compat/imports.py`.
"""

import functools
import inspect
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.backends import registry, torchxla  # noqa: F401 (registers the name first)
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_xlaplugin._distributed import process_group
from torch_xlaplugin._distributed.sharded_tensor import XLAShardedTensor
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._torch import (
    attention,
    autocast,
    compile_backend,
    dlpack,
    serialization,
    storages,
    triton_kernels,
)
from torch_xlaplugin._torch.optimizers import (
    first_step,
    fused_adam,
    groups,
    hooks,
    scalers,
    sparse_steps,
)

Change = Callable[[Any], Any]  # From torch's value to ours.


def _around(ours: Callable[..., Any]) -> Change:
    """`ours` takes torch's function, and then the arguments of the call."""

    def change(theirs: Any) -> Any:
        wrapper = functools.wraps(theirs)(lambda *args, **kw: ours(theirs, *args, **kw))
        vars(wrapper)["__prepare_scriptable__"] = lambda: theirs  # What TorchScript compiles.
        return wrapper

    return change


def _never_xla(function: Any) -> Any:
    """Makes the function's tests for the device "xla" fail. The rest stays torch's own code."""

    def renamed(constant: Any) -> Any:
        if isinstance(constant, tuple):
            return tuple(map(renamed, constant))
        return "torch_xla" if constant == "xla" else constant

    code = inspect.unwrap(function).__code__
    if (constants := renamed(code.co_consts)) == code.co_consts:
        raise LookupError(f'{function.__name__} compares nothing with "xla"')
    inspect.unwrap(function).__code__ = code.replace(co_consts=constants)
    return function


PATCHES: dict[str, Change] = {
    # torch takes "xla" for a device without storage, and would copy each tensor by itself.
    # Views and tied weights would stop sharing memory.
    "torch.Tensor.__deepcopy__": _never_xla,
    "torch.Tensor._reduce_ex_internal": _never_xla,
    # The built-in property tests for torch_xla's dispatch key.
    "torch.Tensor.is_xla": lambda _: property(lambda self: self.device.type == "xla"),
    # The methods would import torch_xla, and the function would export a pointer to no data.
    "torch.Tensor.__dlpack__": _around(dlpack.export),
    "torch.Tensor.__dlpack_device__": _around(dlpack.device_of),
    "torch.utils.dlpack.to_dlpack": _around(dlpack.to_capsule),
    "torch.to_dlpack": lambda _: torch.utils.dlpack.to_dlpack,
    # It would write through the storage's data pointer, which points to no data.
    "torch.UntypedStorage._byteswap": _around(storages.byteswap),
    # Scripts expect "xla" to default to bfloat16, and "cuda" to reach the device on a GPU.
    "torch.autocast.__init__": _around(autocast.initialize),
    "torch.autocast.__enter__": _around(autocast.enter),
    "torch.autocast.__exit__": _around(autocast.leave),
    # Inductor, the default backend of torch.compile, has no code generator for the device.
    "torch._TorchCompileInductorWrapper.__call__": _around(compile_backend.instead_of_inductor),
    # AOTAutograd watches a compiled function's first call with a mode that refuses subclasses.
    "torch._functorch._aot_autograd.runtime_wrappers.HANDLED_TYPES": lambda types: (
        *types,
        XLAShardedTensor,
    ),
    # Adam's step is recorded as one node, and its counts on the device advance in one kernel.
    "torch.optim.adam._multi_tensor_adam": _around(fused_adam.default_step),
    "torch.optim.adam._fused_adam": _around(fused_adam.fused_step),
    # Coalescing a sparse gradient would cost a read, and a compile for each number of entries.
    "torch.optim._functional.sparse_adam": _around(sparse_steps.on_rows(2)),
    "torch.optim.adagrad._single_tensor_adagrad": _around(sparse_steps.on_rows(1)),
    # Flex attention refuses a device that it does not know.
    "torch.nn.attention.flex_attention._validate_device": _around(attention.check_flex_device),
    # Jagged attention would use strided nested tensors, which the device lacks.
    "torch.nested._internal.ops.jagged_scaled_dot_product_attention": _around(attention.jagged),
    # They would make no process group, and hand the tensors to torch_xla's SPMD.
    "torch.distributed.device_mesh.DeviceMesh.__init__": _never_xla,
    "torch.distributed.tensor.distribute_tensor": _never_xla,
    "torch.distributed.tensor.distribute_module": _never_xla,
    # Messages go one at a time, so all ranks have to take those of a batch in the same order.
    "torch.distributed.distributed_c10d.batch_isend_irecv": _around(process_group.in_order),
    "torch.distributed.batch_isend_irecv": lambda _: dist.distributed_c10d.batch_isend_irecv,
    # Unlike the CPU's steps, `_foreach_` ones fail if only some parameters are on a mesh.
    "torch.optim.Optimizer._group_tensors_by_device_and_dtype": lambda theirs: staticmethod(
        _around(groups.by_mesh)(theirs)
    ),
    # A scale that is uploaded, not computed, lets all steps share the first one's program.
    "torch.amp.GradScaler._lazy_init_scale_growth_tracker": _around(first_step.start_scaler),
    # A late check that raises between `unscale_` and `update` would stop training for good.
    "torch.amp.GradScaler.scale": _around(scalers.scale),
    # It changes only the calling thread, and programs run on other threads.
    "torch.set_flush_denormal": _around(executor.set_flush_denormal),
    # AveragedModel's `_foreach_` path raises for integer buffers, unlike the path of the CPU.
    "torch.optim.swa_utils._get_foreach_kernels_supported_devices": _around(
        lambda theirs: [name for name in theirs() if name != "xla"]
    ),
}


def replace(name: str, change: Change) -> None:
    """A patch that no longer fits torch stops the import: going on might give wrong values."""
    path, _, attribute = name.rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
        setattr(owner, attribute, change(getattr(owner, attribute)))
    except (AttributeError, ImportError, LookupError) as error:
        raise ImportError(
            f"torch_xlaplugin has to change {name}, but torch {torch.__version__} differs: {error}"
        ) from error


def apply() -> None:
    for name, change in PATCHES.items():
        replace(name, change)
    autocast.set_default_dtype()

    # These are never removed: a profile can start on another thread, which must not edit the hooks.
    register_optimizer_step_pre_hook(hooks.before_step)
    register_optimizer_step_post_hook(hooks.after_step)
    # torch's own entry imports torch_xla, which need not be installed.
    del registry._COMPILER_FNS["openxla"]
    registry.register_backend(compile_backend.openxla)
    # For `xm.save`. It goes ahead of torch's own entry for PrivateUse1, which has priority 23.
    torch.serialization.register_package(19, serialization.tag, lambda storage, location: None)
    # A spawned DataLoader worker gets a copy, where torch would try to share the memory.
    ForkingPickler.register(torch.UntypedStorage, storages.reduce)
    group = process_group.ProcessGroupXla
    dist.Backend.register_backend("xla", group, extended_api=True, devices=["xla", "cpu"])
    dist.register_rendezvous_handler("xla", process_group.rendezvous)

    # Triton would only say that it cannot reach the pointer. Dynamo has imported it if it is there.
    if kernel := getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", None):
        kernel.__getitem__ = _around(triton_kernels.launcher)(kernel.__getitem__)
    # transformers puts native kernels into the models that it loads. They cannot take xla tensors,
    # and `model.train()` would fail when it finds none for this device.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # DataLoader forks its workers. They leave the device alone, and get an error if they do not.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called.*JAX", RuntimeWarning)
