"""One of two ranks on loopback: trains every head from its own seed, and saves its weights before and after."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

from outheads import HEADS, EnsembleLoss, swap_head


def weights(model):
    # Running statistics follow each rank's last batch, in any DDP model.
    return {k: v.clone() for k, v in model.state_dict().items() if "running" not in k}


rank, folder = int(sys.argv[1]), Path(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
torch.manual_seed(rank)
start, end = {}, {}
for spec in [*HEADS, "random_block", "scaled_block"]:
    model = swap_head("small", spec, 10)
    start[spec] = weights(model)
    parallel, opt = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1)
    loss = EnsembleLoss(F.cross_entropy) if spec in ("ensemble", "dense") else F.cross_entropy
    for _ in range(2):
        opt.zero_grad()
        loss(parallel(torch.randn(4, 3, 8, 8)), torch.randint(10, (4,))).backward()
        opt.step()
    end[spec] = weights(model)
torch.save((start, end), folder / f"rank{rank}.pt")
dist.destroy_process_group()
