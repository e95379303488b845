"""`load_into`: pairing a checkpoint with existing tensors, and filling them in place."""
