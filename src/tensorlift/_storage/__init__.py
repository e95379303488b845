"""Finding and opening checkpoints, local or remote, and committing saves."""
