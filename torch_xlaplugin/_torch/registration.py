"""Makes PrivateUse1 the device "xla", with the recorder as its kernel."""

import torch
from torch._ops import OpOverload

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.frontend.registry import has_kernel
from torch_xlaplugin._lowering.frontend.schemas import base_name
from torch_xlaplugin._torch import attention, bridge, device_module, higher_order, patches, sparse

# Composite kernels that come down to allocation, views and copies. Left as they are, they record
# at most a copy, and their indices are view offsets, which may change without a compile.
_LEFT_COMPOSITE = frozenset(
    {
        *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"),
        *("new_empty_strided", "resize", "resize_as", "resize_as_", "set"),
        *("clone", "_to_copy", "_reshape_copy", "_pin_memory", "lift", "lift_fresh_copy"),
        *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
        *("select_backward", "slice_backward", "diagonal_backward"),
        *("select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter"),
        *("_new_zeros_with_same_feature_meta", "_pack_padded_sequence", "narrow_copy"),
        *("_assert_tensor_metadata", "shallow_copy_data_"),
    }
)


def _is_recorded(op: OpOverload) -> bool:
    if op.is_view or has_kernel(op, "PrivateUse1") or has_kernel(op, "CompositeImplicitAutograd"):
        return False
    if torch.Tag.inplace_view in op.tags or torch.Tag.view_copy in op.tags:
        return False
    returns = op._schema.returns
    is_query = returns and not any("Tensor" in str(value.type) for value in returns)
    if is_query and has_kernel(op, "CompositeExplicitAutograd"):
        return False
    return base_name(op) not in _LEFT_COMPOSITE


def _recorded_operators() -> list[str]:
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return [name for name in names if _is_recorded(bridge.operator(*name.partition(".")[::2]))]


def register() -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise ImportError(
            f"torch has one slot for a backend like this, and {taken!r} has taken it."
        )
    # torch.utils.rename_privateuse1_backend would also turn on nn.Transformer's inference fast
    # path, whose nested tensors and monolithic kernels the device has no use for.
    torch._C._rename_privateuse1_backend("xla")
    if torch._C._dispatch_key_for_device("xla") != "PrivateUse1":
        raise ImportError(f"In torch {torch.__version__}, 'xla' cannot name a PrivateUse1 backend.")
    attention.register()
    higher_order.register()
    sparse.register()
    _C.install(bridge, _recorded_operators())
    _C.register_graph()
    torch._register_device_module("xla", device_module)
    patches.apply()
