"""The process group and the checkpoint that every scenario starts from."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support.files import assert_same, model_like

from tensorlift import distributed
from tensorlift._distributed import gather
from tensorlift._distributed.group import Ranks
from tensorlift._plan import sharing

BACKEND, FOLDER, LOCATION, *SCENARIOS = sys.argv[1:]
torch.set_num_threads(1)  # As torchrun sets it.
dist.init_process_group(BACKEND or None)
FOLDER, DEVICE = Path(FOLDER), "cuda" if "nccl" in dist.get_backend_config() else "cpu"
RANK, WORLD = dist.get_rank(), dist.get_world_size()
sharing.ROUND_BYTES = gather.ROUND_BYTES = 1 << 20  # So that small tensors take many rounds.
TENSORS = model_like(4)
swapped = []
real_swap = Ranks.swap
Ranks.swap = lambda *arguments: swapped.append(1) or real_swap(*arguments)


def everything():
    assert_same(distributed.load(LOCATION, device=DEVICE), TENSORS)
