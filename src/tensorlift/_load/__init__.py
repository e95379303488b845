"""Loading, in four stages: resolve the location, plan the copies, run them, finish the tensors."""
