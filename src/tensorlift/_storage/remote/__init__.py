"""Checkpoints in buckets, on web servers and on the Hub. obstore is imported on first use."""

import re

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None
