"""Checkpoints for the Trainer and Fabric of `lightning`, or of `pytorch_lightning`."""

from tensorlift._integrations.checkpoints.lightning.plugin import CheckpointIO, attach_for_good

__all__ = ["CheckpointIO"]

# LightningCLI reads a checkpoint after it has imported its plugins, and before it makes them.
attach_for_good()
