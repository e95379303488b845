"""The pump in Python, for an installation without the native module."""
