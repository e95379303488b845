"""Checkpoints in buckets, on web servers and on the Hub. obstore is imported on first use."""

import re

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# `Path` leaves one slash of the two.
_MANGLED_URL = re.compile(r"\s*(s3a?|gs|az|azure|abfss?|adl|https?|hf):/", re.IGNORECASE)


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None


def looks_like_url(path: str) -> bool:
    return _MANGLED_URL.match(path) is not None


def without_secrets(text: str) -> str:
    if not looks_like_url(text):
        return text
    scheme, _, rest = text.partition(":")
    return f"{scheme}:" + re.sub(r"[^/]*:.*@|\?.*", "", rest, flags=re.DOTALL)
