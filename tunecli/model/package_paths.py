"""The location of tunecli's source files."""

import os

#: Ends with a separator, so `path.startswith(PACKAGE_DIRECTORY)` identifies tunecli's files.
PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
#: The `sys.path` entry from which tunecli is imported.
PACKAGE_PARENT = os.path.dirname(os.path.dirname(PACKAGE_DIRECTORY))


def get_schemas_directory() -> str:
    """Return the JSON schemas' directory: inside the package in a wheel, beside it in a clone."""
    wheel_directory = os.path.join(PACKAGE_DIRECTORY, "schemas")
    if os.path.isdir(wheel_directory):
        return wheel_directory
    return os.path.join(PACKAGE_PARENT, "schemas")
