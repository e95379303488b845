"""Deltas: tensors as changes to those of a base. docs/delta-format.md fixes the format."""
