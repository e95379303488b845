"""What each rank runs under torchrun: on_ranks.py BACKEND FOLDER LOCATION SCENARIO..."""

import torch.distributed as dist
from ranks import edges, failing, working
from ranks.setting import SCENARIOS

for scenario in SCENARIOS:
    (vars(working) | vars(failing) | vars(edges))[scenario]()
dist.destroy_process_group()
print("done", flush=True)
