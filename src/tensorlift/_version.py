"""The package's own number. `tensorlift.__version__` is that of the safetensors API instead."""


def package_version() -> str:
    from importlib import metadata  # Slow to import, and seldom needed.

    try:
        return metadata.version("tensorlift")
    except metadata.PackageNotFoundError:  # The sources are on the path, and were not installed.
        return "unknown"
