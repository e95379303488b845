"""What each rank runs: on_ranks.py BACKEND FOLDER LOCATION SCENARIO..."""

import edges
import failing
import torch.distributed as dist
import working
from setting import SCENARIOS

for scenario in SCENARIOS:
    (vars(working) | vars(failing) | vars(edges))[scenario]()
dist.destroy_process_group()
print("done", flush=True)
