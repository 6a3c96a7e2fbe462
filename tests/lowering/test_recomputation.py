import pytest
import torch
from support import XLA, assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_xlaplugin as xla
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin.utils.checkpoint import checkpoint as our_checkpoint


def wide_block():
    return nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 16))


def gradients_and_temporaries(through):
    torch.manual_seed(0)
    blocks, x = [wide_block().to(XLA) for _ in range(6)], torch.randn(512, 16).to(XLA)
    x.requires_grad_()
    xla.sync(wait=True)
    y = x
    for block in blocks:
        y = y + through(block, y)
    y.square().mean().backward()
    del y
    xla.sync(wait=True)
    *_, program = executor.programs.entries.values()
    gradients = [x.grad, *(block[0].weight.grad for block in blocks)]
    return gradients, program.compiled.result().memory_analysis().temp_size_in_bytes


@pytest.fixture(scope="module")
def plain():
    return gradients_and_temporaries(lambda block, x: block(x))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("function", "reentrant"), [(checkpoint, False), (checkpoint, True), (our_checkpoint, False)]
)
def test_checkpointing_halves_the_memory_and_changes_no_gradient(plain, function, reentrant):
    gradients, temporaries = gradients_and_temporaries(
        lambda block, x: function(block, x, use_reentrant=reentrant)
    )
    assert_close(gradients, plain[0])
    assert temporaries < plain[1] / 2


@pytest.mark.cpu
def test_checkpointing_saves_memory_under_torch_compile():
    def temporaries(through):
        blocks = [nn.Sequential(*wide_block()[:2], nn.Linear(256, 16)).to(XLA) for _ in range(6)]

        @torch.compile(backend="openxla")
        def loss(y):
            for block in blocks:
                y = y + through(block, y)
            return y.sum()

        loss(torch.randn(512, 16).to(XLA)).backward()
        xla.sync(wait=True)
        return next(reversed(executor.programs.entries.values())).needs.temporaries

    saving = temporaries(lambda block, x: checkpoint(block, x, use_reentrant=False))
    assert saving < temporaries(lambda block, x: block(x)) / 2
