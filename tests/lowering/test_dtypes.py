import pytest
import torch
from support import XLA, assert_close, assert_like_eager, every_mode

pytestmark = every_mode

NAMES = (
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2 float8_e8m0fnu"
)


@pytest.mark.parametrize("name", NAMES.split())
def test_a_round_trip_keeps_every_bit(name):
    dtype = getattr(torch, name)
    data = torch.randint(2 if name == "bool" else 256, (3, 32), dtype=torch.uint8)
    back = data.view(dtype).to(XLA).cpu()
    assert back.dtype == dtype
    assert torch.equal(back.view(torch.uint8), data)


def test_arithmetic_works_in_every_ordinary_dtype():
    dtypes = [
        getattr(torch, name) for name in NAMES.split()[:15] if name[:5] not in "uint1 uint3 uint6"
    ]
    assert_like_eager(lambda x: [x.to(d) * x.to(d) + x.to(d) for d in dtypes], torch.arange(5))


def test_64_bit_values_keep_their_width():
    big = torch.tensor([2**62 + 1], device=XLA)
    fine = torch.tensor([1 + 2**-50], dtype=torch.float64, device=XLA)
    assert (big + (2**40 + 1)).item() == 2**62 + 2**40 + 2
    assert (fine - 1).item() == 2**-50


def test_the_users_jax_configuration_is_left_alone():
    import jax.numpy as jnp

    assert (torch.ones(1, dtype=torch.float64, device=XLA) * 2).item() == 2
    assert jnp.asarray(1.0).dtype == jnp.float32


def test_the_default_dtype_is_followed():
    torch.set_default_dtype(torch.float64)
    try:
        assert_like_eager(
            lambda x: (x / 3, x * 0.1, torch.ones(2, device=x.device)), torch.arange(3)
        )
    finally:
        torch.set_default_dtype(torch.float32)
    assert (torch.arange(3, device=XLA) / 3).dtype == torch.float32


def test_copies_convert_and_broadcast_in_every_direction():
    source = torch.tensor([1.5, -2.5, 3.0])
    for start in ("cpu", XLA):
        for end in ("cpu", XLA):
            target = torch.zeros(3, 2, dtype=torch.int32, device=end).t()
            target.copy_(source.to(start))
            assert target.tolist() == [[1, -2, 3]] * 2


def test_type_names_and_legacy_constructors_stay_on_the_device():
    x = torch.ones(2, device=XLA)
    made = [torch.arange(2).type(x.type()), torch.arange(2).type_as(x), x.new([0, 1])]
    assert {(t.device, t.dtype) for t in [*made, x.new(2, 3), x.new()]} == {(XLA, torch.float32)}
    assert_close(made, [torch.arange(2.0)] * 3)


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_a_cast_to_float8_overflows_as_eagers_does(name):
    dtype = getattr(torch, f"float8_{name}")
    x = torch.tensor([1.5, 240, 448, 465, 500, -3000, 57344, 7e4, 1e30, torch.inf, torch.nan])
    assert_like_eager(
        lambda x: [source.to(dtype).float() for source in (x, x.bfloat16(), x.double())], x
    )


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32, torch.complex64])
def test_swapping_a_storages_bytes_shows_in_its_tensors(dtype):
    def swap(x):
        x = x * 3
        x.untyped_storage().byteswap(dtype)
        return x.view(torch.uint8)

    assert_like_eager(swap, torch.arange(6).to(dtype))


def test_a_fill_value_may_be_a_cpu_tensor():
    assert_like_eager(lambda x: x.masked_fill(x > 0, torch.tensor(-7.0)), torch.randn(5))
