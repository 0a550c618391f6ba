"""Trains with a process per GPU, under torchrun, and prints numbers that sum up the result.

Usage: distributed.py ddp|fsdp2|lightning|graph. It knows nothing of dp.
"""

import os
import sys

import torch
from torch import distributed, nn

STEPS = 6
RANK = int(os.environ["RANK"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 8)).double()


def batches():
    generator = torch.Generator().manual_seed(RANK)
    return [torch.randn(16, 64, generator=generator, dtype=torch.float64) for _ in range(STEPS)]


def loss_of(model, batch):
    return (model(batch) - batch[:, :8]).square().mean()


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch.to(DEVICE)).backward()
        optimizer.step()
    return list(model.parameters())


def ddp():
    return train(nn.parallel.DistributedDataParallel(make_model().to(DEVICE)))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    return [part.full_tensor() for part in train(fully_shard(make_model().to(DEVICE)))]


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module = Module()
    ranks = distributed.get_world_size()
    options = {"max_epochs": 1, "precision": "64-true", "barebones": True}
    trainer = Trainer(
        accelerator="gpu", devices=ranks, strategy="ddp", use_distributed_sampler=False, **options
    )
    trainer.fit(module, torch.utils.data.DataLoader(batches(), batch_size=None))
    return list(module.parameters())


def graph():
    data = torch.arange(6000, dtype=torch.float64, device=DEVICE) * (RANK + 1)
    for _ in range(STEPS):
        distributed.all_reduce(data.mul_(0.25).add_(RANK))
        torch.cuda.synchronize()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        distributed.all_reduce(data.mul_(0.25).add_(RANK))
    for _ in range(STEPS):
        captured.replay()
    torch.cuda.synchronize()
    return [data]


def main():
    torch.cuda.set_device(DEVICE)
    distributed.init_process_group("nccl")
    tensors = {"ddp": ddp, "fsdp2": fsdp2, "lightning": lightning, "graph": graph}[sys.argv[1]]()
    norms = " ".join(str(tensor.detach().norm().item()) for tensor in tensors)
    # In one write, since the ranks share a pipe.
    sys.stdout.write(f"result: {RANK} {norms};\n")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
