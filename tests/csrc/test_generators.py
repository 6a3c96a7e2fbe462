import copy

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, every_mode, samples
from torch.utils.checkpoint import checkpoint

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm

pytestmark = every_mode


def draw(generator=None):
    return torch.rand(8, device=XLA, generator=generator).tolist()


@pytest.mark.parametrize("seed", [torch.manual_seed, torch.xla.manual_seed, xla.manual_seed])
def test_a_seed_replays_the_stream(seed):
    streams = []
    for value in (5, 5, 6, -1, 2**64 - 2):
        seed(value)
        streams += [draw(), draw()]
    assert streams[:2] == streams[2:4]
    assert len(set(map(tuple, streams))) == 8


def test_numbers_do_not_depend_on_where_the_cuts_fall():
    apart = [draw(), draw()]
    torch.manual_seed(0)
    together = [torch.rand(8, device=XLA) for _ in range(2)]
    assert [x.tolist() for x in together] == apart


def test_new_numbers_need_no_compile():
    draw()
    compiles = samples("CompileTime")
    torch.manual_seed(9)
    assert draw() != draw()
    assert samples("CompileTime") == compiles


@pytest.mark.parametrize("module", [torch.xla, xm])
def test_a_saved_state_resumes_the_stream(module):
    draw()
    state = module.get_rng_state()
    expected = [draw(), draw()]
    module.set_rng_state(state)
    assert [draw(), draw()] == expected


def test_streams_are_independent():
    expected, cpu_state = draw(), torch.get_rng_state()
    torch.manual_seed(0)
    own = torch.Generator("xla").manual_seed(3)
    twins = [own.clone_state(), copy.deepcopy(own), torch.Generator(XLA).set_state(own.get_state())]
    first = draw(own)
    with torch.random.fork_rng(device_type="xla"):
        draw()
    assert draw() == expected != first
    assert [draw(twin) for twin in twins] == [first] * 3
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert (own.device.type, own.initial_seed()) == ("xla", 3)


def test_the_wrong_generator_or_state_is_refused():
    with pytest.raises(RuntimeError, match="Expected a 'xla' device type for generator"):
        draw(torch.Generator())
    with pytest.raises(RuntimeError, match="has 16 bytes"):
        torch.xla.set_rng_state(torch.get_rng_state())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_recomputes_with_the_same_dropout(reentrant):
    def block(x):
        with torch.autocast("xla"):
            return F.dropout(x @ x, 0.5).float().square()

    def run(call):
        torch.manual_seed(1)
        x = torch.linspace(0, 1, 64).view(8, 8).to(XLA).requires_grad_()
        out = call(x)
        xla.sync()
        out.sum().backward()
        return out, x.grad, draw()

    assert_close(run(lambda x: checkpoint(block, x, use_reentrant=reentrant)), run(block))
