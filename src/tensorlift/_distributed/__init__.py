"""Sharing a load or a save among the ranks of a process group."""
