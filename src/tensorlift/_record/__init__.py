"""Record, then run: the loader of another library works on tensors that hold no bytes."""
