"""Three steps under `accelerate launch --use_fsdp`. Each takes 8 of the 16 rows on each rank."""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from lightning_runs import loader, network

accelerator, model = Accelerator(), network()
rows = torch.utils.data.DataLoader(loader(16).dataset, 8)
model, optimizer, rows = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.5), rows)
for _ in range(3):
    for x, y in rows:
        optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
assert accelerator.device.type == "xla"
assert accelerator.distributed_type == "FSDP"
accelerator.save(accelerator.get_state_dict(model), sys.argv[1])
accelerator.end_training()
