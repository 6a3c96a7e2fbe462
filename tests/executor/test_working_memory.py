"""The temporaries and outputs that the CPU keeps from one run to the next."""

import time

import pytest
import torch
from support import XLA

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor import flight

pytestmark = pytest.mark.cpu


def run_with_temporaries(size):
    x = torch.ones(size, 64).to(XLA)
    assert ((x @ x.T) @ x).sum(1)[0].item() == 64 * 64 * size
    _C.await_working_memory()


@pytest.fixture(autouse=True)
def _none_kept():
    torch.xla.empty_cache()


def test_one_block_serves_the_largest_program_and_the_smaller_ones():
    for size in 1024, 2048, 1024:
        run_with_temporaries(size)
    assert 4 * 2048**2 <= _C.release_working_memory() < 5 * 2048**2


def test_empty_cache_gives_it_back():
    run_with_temporaries(1024)
    torch.xla.empty_cache()
    assert _C.release_working_memory() == 0


def test_an_idle_process_gives_it_back():
    run_with_temporaries(1024)
    time.sleep(flight.IDLE_SECONDS + 1)
    assert _C.release_working_memory() == 0


def computed(rows):
    x = torch.ones(rows, 1001, device=XLA)
    torch.xla.synchronize()
    time.sleep(0.05)  # XLA lets go of it a moment later.
    return x


@pytest.mark.usefixtures("static_shapes")
def test_outputs_of_many_sizes_do_not_pile_up():
    for rows in 3001, 3002, 3003, 3003:
        computed(rows)
    torch.xla.synchronize()
    assert _C.release_working_memory() == 4 * 3003 * 1001


def test_a_tensor_deleted_while_idle_is_not_kept():
    x = computed(3001)
    torch.xla.empty_cache()
    del x
    torch.xla.synchronize()
    assert _C.release_working_memory() == 0
