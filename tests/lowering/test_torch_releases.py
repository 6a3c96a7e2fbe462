"""What only some of the supported stacks have. `make matrix` runs each of these on one at least."""

import pytest
import torch
from support import XLA, assert_close, assert_like_eager, to, twins

from torch_xlaplugin.debug import metrics

since_2_14 = pytest.mark.skipif(torch.__version__ < (2, 14), reason="new in torch 2.14")


@since_2_14
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_the_polar_decomposition(dtype):
    assert_like_eager(lambda a: tuple(torch.linalg.polar(a)), torch.randn(2, 5, 3, dtype=dtype))


@since_2_14
def test_the_hermitian_square_root_of_definite_indefinite_and_undefined_matrices():
    nan = float("nan")
    matrices = [[[2, nan], [0.5, 1]], [[1, 0], [0, -1]], [[1, 0], [nan, 1]]]
    assert_like_eager(torch.linalg.matrix_sqrth, torch.tensor(matrices))


@since_2_14
def test_the_operator_behind_assigning_to_data_makes_an_alias():
    def assign(target, source):
        torch.ops.aten.shallow_copy_data_(target, source)
        source.add_(1)
        return target

    assert_like_eager(assign, torch.zeros(2), torch.ones(3))


@pytest.fixture
def torchvision():
    return pytest.importorskip("torchvision")


def test_a_torchvision_model_matches_the_cpu_in_training(torchvision):
    resnet = torchvision.models.resnet
    reference, model = twins(resnet.ResNet(resnet.BasicBlock, [1] * 4, num_classes=3).double())
    images, labels = torch.randn(4, 3, 32, 32, dtype=torch.float64), torch.tensor([0, 1, 2, 1])

    def step(model, images, labels):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        return loss, [parameter.grad for parameter in model.parameters()], list(model.buffers())

    assert_close(step(model, *to(XLA, (images, labels))), step(reference, images, labels))
    assert metrics.executed_fallback_ops() == []


def test_torchvision_transforms_run_on_the_device():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    steps = v2.ToDtype(torch.float32, scale=True), v2.Resize(12), v2.CenterCrop(10)
    pipeline = v2.Compose([*steps, v2.GaussianBlur(3, 1.0), v2.Normalize([0.5] * 3, [0.25] * 3)])
    assert_like_eager(pipeline, torch.randint(256, (2, 3, 16, 20), dtype=torch.uint8))


def test_torchvision_operators_give_the_values_and_gradients_of_the_cpu(torchvision):
    def detect(features, boxes, scores):
        kept = boxes[torchvision.ops.nms(boxes, scores, 0.5)]
        pooled = torchvision.ops.roi_align(features.requires_grad_(), [kept], 2)
        return kept, pooled, torch.autograd.grad(pooled.square().sum(), features)

    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [3, 3, 7, 7]])
    arguments = torch.randn(1, 2, 8, 8), boxes, torch.tensor([0.5, 0.9, 0.1])
    actual = detect(*to(XLA, arguments))
    assert actual[1].device == XLA
    assert_close(actual, detect(*arguments))
