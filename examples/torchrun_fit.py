"""Train with DistributedDataParallel, then fit one posterior on all the ranks' shards.

torchrun --nproc-per-node 2 examples/torchrun_fit.py posterior.safetensors
"""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pylla


def main(path: str) -> None:
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):  # a GPU for each rank
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    # The timeout bounds the wait for the slowest rank's pass over its shard.
    dist.init_process_group(backend, timeout=timedelta(minutes=10))

    # Put your own data and model here. Two ranks cannot split 501 rows evenly, so the sampler
    # repeats one, which the fit leaves out.
    torch.manual_seed(0)
    x = torch.randn(501, 2)
    data = TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())
    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = DataLoader(data, batch_size=64, sampler=sampler)
    network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2)).to(device)
    model = nn.parallel.DistributedDataParallel(network)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for epoch in range(10):
        sampler.set_epoch(epoch)
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()
    # Training leaves each rank with its own batch-norm statistics, and a fit needs one model.
    for buffer in model.buffers():
        dist.broadcast(buffer, src=0)

    # Every rank calls fit, and every rank gets the posterior of all the rows.
    la = pylla.Laplace(model, "classification", "all", "kron")
    la.fit(loader, process_group=dist.group.WORLD)

    # Nothing else communicates, so one rank can go on alone.
    if dist.get_rank() == 0:
        la.optimize_hyperparameters(train_loader=loader)  # better: pass validation data
        la.save(path)
        la = pylla.load(path, network)  # the file needs no wrapper
        print(f"fitted on {la.n_data} rows; p(y | x = (1, 1)) = {la(torch.ones(1, 2))[0].tolist()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "posterior.safetensors")
