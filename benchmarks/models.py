"""The networks that the benchmarks time. Values are compared with dropout off."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Cache = tuple[Tensor, Tensor]


def mlp(depth: int = 8, width: int = 64) -> nn.Module:
    net = nn.Sequential()
    for _ in range(depth):
        net.extend([nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()])
    return net.append(nn.Linear(width, 10))


def digit_net() -> nn.Module:
    features = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Linear(64 * 12 * 12, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*features, *head)


def _conv_norm(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
        else:
            layers = [(inputs, width, 3, stride), (width, width, 3)]
        self.branch = nn.Sequential(_conv_norm(*layers[0]))
        for layer in layers[1:]:
            self.branch.extend([nn.ReLU(inplace=True), _conv_norm(*layer)])
        same = inputs == self.outputs and stride == 1
        self.shortcut = nn.Identity() if same else _conv_norm(inputs, self.outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet(depth: int) -> nn.Module:
    net = nn.Sequential(_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    channels = 64
    for stage, count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        for index in range(count):
            block = _Block(channels, 64 << stage, 2 if stage and not index else 1, depth == 50)
            channels = block.outputs
            net.append(block)
    return net.extend(_classifier(channels))


def separable_net() -> nn.Module:
    """Depthwise and pointwise convolutions in turn, as in MobileNet."""
    net, channels = nn.Sequential(_conv_norm(3, 32, 3, 2), nn.ReLU6()), 32
    for width, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)):
        net.extend([_conv_norm(channels, channels, 3, stride, channels), nn.ReLU6()])
        net.extend([_conv_norm(channels, width, 1), nn.ReLU6()])
        channels = width
    return net.extend(_classifier(channels))


class Encoder(nn.Module):
    """A BERT-like classifier."""

    def __init__(
        self, words: int, width: int, depth: int, length: int = 128, dropout: float = 0
    ) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.places = nn.Parameter(torch.randn(length, width))
        sizes = width, width // 64, 4 * width
        layers = (
            nn.TransformerEncoderLayer(*sizes, dropout, "gelu", batch_first=True)
            for _ in range(depth)
        )
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(width, 10)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.layers(self.words(ids) + self.places[: ids.shape[1]])[:, 0])


class Recurrent(nn.Module):
    """A GRU cell in a Python loop."""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(32, 64), nn.Linear(64, 10)

    def forward(self, sequence: Tensor) -> Tensor:
        state = sequence.new_zeros(len(sequence), 64)
        for item in sequence.unbind(1):
            state = self.cell(item, state)
        return self.head(state)


class _DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.head_size, hidden = width // heads, width * 11 // 4
        self.before_attention, self.before_mlp = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, kv_heads * self.head_size, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, angles: Tensor, cache: Cache | None, place: Tensor) -> Tensor:
        def heads(projection: nn.Module) -> Tensor:
            return projection(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)

        def rotated(t: Tensor) -> Tensor:
            first, second = t.chunk(2, -1)
            return t * angles[0] + torch.cat([-second, first], -1) * angles[1]

        normed = self.before_attention(x)
        q, k, v, seen = rotated(heads(self.q)), rotated(heads(self.k)), heads(self.v), None
        if cache is not None:
            k, v = cache[0].index_copy_(2, place, k), cache[1].index_copy_(2, place, v)
            seen = torch.arange(k.shape[2], device=x.device) <= place[:, None]
        mixed = F.scaled_dot_product_attention(
            q, k, v, seen, is_causal=seen is None, enable_gqa=True
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.before_mlp(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """A Llama-style model. With `cached_batch`, each call decodes one token into a static cache."""

    def __init__(self, words: int, width: int, depth: int, length: int, cached_batch: int = 0):
        super().__init__()
        heads, kv_heads = width // 32, width // 64
        self.words = nn.Embedding(words, width)
        self.layers = nn.ModuleList(_DecoderLayer(width, heads, kv_heads) for _ in range(depth))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, words, bias=False)
        turns = torch.outer(torch.arange(length), 1e4 ** -(torch.arange(16) / 16)).repeat(1, 2)
        self.angles = nn.Buffer(torch.stack([turns.cos(), turns.sin()]))
        self.place = nn.Buffer(torch.zeros(1, dtype=torch.int64))
        self.is_cached = bool(cached_batch)
        for layer in self.layers:
            layer.keys, layer.values = (
                nn.Buffer(torch.zeros(cached_batch, kv_heads, length, 32)) for _ in range(2)
            )

    def forward(self, ids: Tensor) -> Tensor:
        angles = self.angles[:, self.place] if self.is_cached else self.angles
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x, angles, (layer.keys, layer.values) if self.is_cached else None, self.place)
        if self.is_cached:
            self.place.add_(1).remainder_(self.angles.shape[1])
        return self.head(self.norm(x)).flatten(0, 1)
