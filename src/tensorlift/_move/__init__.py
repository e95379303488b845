"""Moving tensors between host memory and a GPU."""
