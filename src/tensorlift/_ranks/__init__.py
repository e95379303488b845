"""Loading and saving across the ranks of torch.distributed."""
