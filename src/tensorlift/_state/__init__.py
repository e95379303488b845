"""Nested training state: saving it as one checkpoint, resuming from it, and keeping a history."""
