"""Saving: plan the files, run the copies into a sink, commit."""
