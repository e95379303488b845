"""Pure geometry: regions of tensors, batches, shards, and who reads what."""
