"""Trains with torch.nn.DataParallel, and compares the result with one device's.

Usage: data_parallel.py [DEVICE...]. It knows nothing of dp. Exits with 77 if it cannot run.
"""

import copy
import sys

try:
    import torch
    from torch import nn
except ImportError:
    print("PyTorch is not installed.")
    sys.exit(77)

STEPS = 10
# In float64, only the order of the sums over the batch differs.
TOLERANCE = 1e-12


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def main():
    devices = []
    if torch.cuda.is_available():
        torch.cuda.init()
        devices = [int(word) for word in sys.argv[1:]] or list(range(torch.cuda.device_count()))
    if len(devices) < 2:
        print("This needs two GPUs.")
        return 77

    torch.manual_seed(0)
    home = torch.device("cuda", devices[0])
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 14 * 14, 10)]
    model = nn.Sequential(*layers).double().to(home)
    size = 8 * len(devices)
    batches = [
        (torch.randn(size, 3, 16, 16).double().to(home), torch.randint(10, (size,)).to(home))
        for _ in range(STEPS)
    ]
    expected = train(copy.deepcopy(model), batches)
    found = train(nn.DataParallel(model, devices), batches)
    difference = (found - expected).abs().max().item()
    print(f"{len(devices)} devices differ from one by at most {difference:.1e}")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
