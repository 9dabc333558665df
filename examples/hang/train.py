"""A DDP script that hangs in silence: one rank's shard is a pipe that nobody writes to."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist


def read_shard(path: Path) -> torch.Tensor:
    return torch.tensor([float(word) for word in path.read_text().split()])


def main() -> None:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    shards = sorted(Path(sys.argv[1]).iterdir())
    for shard in shards[dist.get_rank() :: dist.get_world_size()]:
        model(read_shard(shard)).sum().backward()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
