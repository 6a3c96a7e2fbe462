"""What a step of each benchmark is: a model, its batches, and how it is trained."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import models, stock

Batch = Callable[[], tuple[Tensor, Tensor]]


@dataclass
class Workload:
    model: nn.Module
    batch: Batch
    optimizer: partial[torch.optim.Optimizer] | None = None  # None for inference.
    amp: bool = False  # float16 autocast with a gradient scaler, and a sync-free optimizer on xla.


def _numbers(*shape: int) -> Batch:
    return lambda: (torch.randn(shape), torch.randint(10, shape[:1]))


def _tokens(words: int, batch: int, length: int, per_token: bool = False) -> Batch:
    labels = (words, (batch * length,)) if per_token else (10, (batch,))
    return lambda: (torch.randint(words, (batch, length)), torch.randint(*labels))


_ADAMW = partial(torch.optim.AdamW, lr=1e-3)
_GENTLE_ADAMW = partial(torch.optim.AdamW, lr=1e-5)
_MOMENTUM = partial(torch.optim.SGD, lr=1e-2, momentum=0.9)
_SGD = partial(torch.optim.SGD, lr=1e-3)

Table = dict[str, Callable[[], Workload]]

EVERYWHERE: Table = {
    "mlp": lambda: Workload(models.mlp(), _numbers(32, 64), _ADAMW),
    "recurrent": lambda: Workload(models.Recurrent(), _numbers(16, 32, 32), _ADAMW),
    "mnist": lambda: Workload(models.digit_net(), _numbers(32, 1, 28, 28), _MOMENTUM),
    "resnet_infer": lambda: Workload(models.resnet(18).eval(), _numbers(4, 3, 224, 224)),
    "resnet_train": lambda: Workload(models.resnet(18), _numbers(16, 3, 64, 64), _SGD),
    "encoder": lambda: Workload(models.Encoder(8192, 256, 4), _tokens(8192, 8, 128), _GENTLE_ADAMW),
    "decoder_train": lambda: Workload(
        models.Decoder(4096, 256, 4, 128), _tokens(4096, 4, 128, per_token=True), _ADAMW
    ),
    "decoder_decode": lambda: Workload(
        models.Decoder(4096, 256, 4, 128, cached_batch=4).eval(),
        _tokens(4096, 4, 1, per_token=True),
    ),
    "separable": lambda: Workload(models.separable_net(), _numbers(16, 3, 64, 64), _SGD),
    "mlp_deep": lambda: Workload(models.mlp(depth=80), _numbers(32, 64), _GENTLE_ADAMW),
}

CUDA_ONLY: Table = {
    "mnist_amp": lambda: Workload(models.digit_net(), _numbers(32, 1, 28, 28), _MOMENTUM, True),
    "bert_amp": lambda: Workload(
        models.Encoder(30522, 768, 12, dropout=0.1), _tokens(30522, 30, 128), _GENTLE_ADAMW, True
    ),
    "resnet18_infer": lambda: Workload(models.resnet(18).eval(), _numbers(64, 3, 224, 224)),
    "resnet50_infer": lambda: Workload(models.resnet(50).eval(), _numbers(64, 3, 224, 224)),
}


def _stock(name: str, size: str) -> Workload:
    return Workload(*stock.ARCHITECTURES[name](stock.SIZES[size]), _GENTLE_ADAMW)


STOCK: Table = {
    f"{name}_{size}": partial(_stock, name, size)
    for size in stock.SIZES
    for name in stock.ARCHITECTURES
}

WORKLOADS = EVERYWHERE | CUDA_ONLY | STOCK
