"""The parts of `load_into` that import torch: its modules, their hooks, and transformers' rules."""
