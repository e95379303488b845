"""Checkpoints on a local filesystem."""
