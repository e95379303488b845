"""Sharded models on each torch. FSDP2 is private before 2.6, and in 2.4 it needs a GPU."""

import torch

HAS_FSDP2 = torch.__version__ >= "2.6"
if HAS_FSDP2:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Shard
else:
    from torch.distributed._tensor import DTensor, Shard, distribute_tensor

    def fully_shard(model, mesh):
        """Gives it the parameters that FSDP2 would. It then cannot run."""
        for part in model.modules():
            for name, it in part._parameters.items():
                part._parameters[name] = torch.nn.Parameter(distribute_tensor(it, mesh, [Shard(0)]))


__all__ = ["HAS_FSDP2", "DTensor", "Shard", "fully_shard"]
