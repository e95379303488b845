"""A pytest plugin, `-p support.no_native`, that hides the native module from its process."""

import sys

sys.modules["tensorlift._pump._native"] = None  # Importing it now fails.
