"""Slow on purpose: each batch has a size of its own, and meets an operator that needs it fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import torch_xlaplugin as xla

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20
device = xla.device()
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = [(torch.randn(n, 256), torch.randint(10, (n,))) for n in range(120, 120 + steps)]

for inputs, labels in batches:
    optimizer.zero_grad()
    mixed = torch.fft.fft(inputs.to(device), dim=0).real  # The fault.
    logits = model(mixed / len(mixed))
    loss = F.cross_entropy(logits, labels.to(device))
    loss.backward()
    optimizer.step()
    xla.sync()

print(f"final loss {loss.item():.3f}")
