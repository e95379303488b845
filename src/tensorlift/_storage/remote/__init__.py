"""Checkpoints in buckets, on web servers and on the Hub. obstore is imported on first use."""
