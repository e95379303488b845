"""Running models that are larger than the GPU."""
