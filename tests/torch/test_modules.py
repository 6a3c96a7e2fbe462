import copy

import pytest
import torch
from support import XLA, assert_close, every_mode, twins
from torch import nn

from torch_xlaplugin.debug import metrics

pytestmark = every_mode


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    net = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5))
    net[1].weight = net[0].weight
    net(torch.arange(4)).square().sum().backward()
    parameters, expected = list(net.parameters()), copy.deepcopy(net.state_dict())
    for target in (XLA, torch.float64, "cpu", torch.float32, XLA):
        net.to(target)
        assert all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
        assert net[1].weight is net[0].weight
    assert net[0].weight.grad.device == net[2].running_mean.device == XLA
    assert_close(net.state_dict(), expected)


def test_an_optimizer_made_before_the_move_still_trains_the_module():
    layer = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    expected = layer.weight.detach() - 1
    layer.to(XLA)(torch.ones(2, device=XLA)).backward()
    optimizer.step()
    assert_close(layer.weight, expected)


def test_lazy_and_meta_modules_materialize_on_the_device():
    lazy = nn.LazyLinear(3).to(XLA)
    x = torch.ones(2, device=XLA)
    meta = nn.Linear(2, 3, device="meta").to_empty(device=XLA)
    expected = lazy(x)
    meta.load_state_dict(lazy.state_dict())
    assert meta.weight.device == lazy.weight.device == XLA
    assert_close(meta(x), expected)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(True))
        self.head = nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, x):
        return self.head(self.body(x) + x)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 2)), (3, 4)),
        (Residual, (2, 3, 6, 6)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), (2, 3, 8)),
    ],
    ids=["mlp", "resnet", "encoder"],
)
def test_common_networks_train_and_evaluate_with_no_fallback(build, shape):
    def run(net, x):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        net(x).sin().mean().backward()
        optimizer.step()
        with torch.no_grad():
            return net.eval()(x), net.state_dict()

    reference, net = twins(build())
    x = torch.randn(shape)
    assert_close(run(net, x.to(XLA)), run(reference, x), rtol=1e-4, atol=1e-5)
    assert metrics.executed_fallback_ops() == []


@pytest.mark.parametrize("use_buffers", [False, True])
def test_weight_averaging_matches_eager(use_buffers):
    batches = torch.randn(3, 8, 4)

    def average(net):
        averaged = torch.optim.swa_utils.AveragedModel(net, use_buffers=use_buffers)
        for batch in batches:
            net(batch.to(net.weight.device))
            net.weight.data.add_(1)
            averaged.update_parameters(net)
        return averaged.state_dict()

    assert_close(*map(average, twins(nn.BatchNorm1d(4))))
