import pytest
import torch
from support import XLA, assert_close, assert_like_eager, every_mode

import torch_xlaplugin as xla

pytestmark = every_mode

VIEWS = {
    "row": lambda x: x[2],
    "stepped": lambda x: x[1::2, ::3],
    "transposed": lambda x: x.t()[1:],
    "diagonal": lambda x: x.diagonal(1),
    "across rows": lambda x: x.view(-1)[4:15],
    "windows": lambda x: x.unfold(1, 2, 3),
    "element": lambda x: x[3, 5],
    "empty": lambda x: x[2:2],
    "bits": lambda x: x.view(torch.int16)[1, 1::2],
    "complex": lambda x: torch.view_as_complex(x.view(12, 2))[3:5].conj(),
    "negated": lambda x: torch.view_as_complex(x.view(12, 2)).conj().imag,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_writes_pass_between_a_view_and_its_base(view):
    def program(base):
        part = view(base)
        part.add_(3)
        seen = base.clone()
        base.mul_(2)
        return seen, part.clone(), part.stride(), part.storage_offset()

    assert_like_eager(program, torch.arange(24.0).view(4, 6))


def test_a_clone_and_its_source_go_their_own_ways():
    source = torch.ones(3, device=XLA) * 2
    xla.sync()
    clone = source.clone()
    source.add_(1)
    xla.sync()
    clone.sub_(1)
    assert (source.tolist(), clone.tolist()) == ([3] * 3, [1] * 3)


@pytest.mark.parametrize("size", [4, 1 << 19], ids=["small", "large"])
def test_transfers_are_snapshots(size):
    host = torch.ones(size)
    x = host.to(XLA, non_blocking=True)
    host.zero_()
    x.cpu().zero_()
    y = x + 1
    back = y.cpu()
    y.add_(1)
    xla.sync(wait=True)
    assert_close(
        (x, back, y[1:3]), (torch.ones(size), torch.full([size], 2.0), torch.full([2], 3.0))
    )


@pytest.mark.parametrize("first", [torch.bool, torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_tensors_of_several_dtypes_share_an_arena(first):
    def program(bits):
        arena = torch.empty(24, dtype=torch.uint8, device=bits.device)
        one = torch.ones(8 // first.itemsize).to(first).to(bits.device)
        arena[:8].view(first).copy_(one)
        arena[8:].view(torch.int16).copy_(bits)
        arena[:8].view(first).copy_(one)
        return arena

    # As floats these are signalling NaNs and denormals, which a conversion would change.
    assert_like_eager(program, torch.tensor([0x7F81, 0x7C01, -1, 1, 5, -127, 0x7D7D, 0]).short())


def test_resizing_keeps_the_contents_and_the_views():
    def program(x):
        view = x[1:]
        x.resize_(2, 4)[1].fill_(9)
        view.add_(1)
        return x, x.new_empty(0).set_(x.untyped_storage(), 2, (2, 2), (1, 3))

    assert_like_eager(program, torch.arange(4.0))


def test_memory_formats_are_kept():
    x = torch.randn(2, 3, 4, 5)
    moved = x.to(XLA, memory_format=torch.channels_last)
    for result in (moved, moved * 2, moved.cpu(), moved.clone()):
        assert result.is_contiguous(memory_format=torch.channels_last)
    assert_close(moved.as_strided([120], [1]), x.permute(0, 2, 3, 1).flatten())


def test_a_freed_storage_is_an_error_until_it_is_filled_again():
    x = torch.ones(4, device=XLA)
    x.untyped_storage().resize_(0)
    for use in (x.cpu, x.sin):
        with pytest.raises(RuntimeError, match="storage has 0"):
            use()
    x.untyped_storage().resize_(16)
    assert x.fill_(2).tolist() == [2] * 4


def test_a_slice_of_a_storage_is_refused():
    part = torch.ones(64, device=XLA).untyped_storage()[128:]
    with pytest.raises(RuntimeError, match="has no address"):
        part.cpu()


def test_foreach_writes_to_one_storage_happen_in_order():
    def program(x):
        torch._foreach_add_([x, x, x[1:]], 1.0)
        return x

    assert_like_eager(program, torch.zeros(3))


def test_autograd_sees_writes_through_views():
    def program(x):
        y = x.requires_grad_() * 2
        y[1:].mul_(y[0].clone())
        return torch.autograd.grad(y.square().sum(), x)

    assert_like_eager(program, torch.arange(1.0, 4.0))
    y = torch.ones(2, device=XLA, requires_grad=True).exp()
    y[0] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
