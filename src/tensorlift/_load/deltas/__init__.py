"""Loading the tensors of a delta.

landing.py   The steps, from the reads to their values.
lineage.py   For one tensor, which files lead to its values.
pieces.py    Some of a tensor's words, in memory where the codec works.
blocks.py    Fetching, checking and applying blocks of changes.
ahead.py     Fetching a delta before it is loaded.
versions.py  Which version a rank's part holds.
"""
