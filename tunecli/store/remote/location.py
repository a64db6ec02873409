"""The file in an experiment directory that records the URL of its copy in object storage."""

import os

import msgspec

from tunecli.model.errors import TuneError
from tunecli.store import paths

LOCATION_FILE = ".mirror.json"
#: The directory of the journal's segments. It exists only in the remote copy.
SEGMENTS_DIRECTORY = ".journal"


class RemoteLocation(msgspec.Struct, frozen=True):
    """The contents of `LOCATION_FILE`."""

    #: The spec's value when the copy was made. If the spec's value changes, a new copy is made.
    upload_dir: str
    url: str


def read_remote_location(directory: str) -> RemoteLocation | None:
    """Return the location that is recorded in `directory`, or None if it has no remote copy."""
    path = os.path.join(directory, LOCATION_FILE)
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=RemoteLocation)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise TuneError(f"{path} is damaged: {error}. Delete it and resume") from None


def get_remote_url(directory: str) -> str | None:
    """Return the URL of the remote copy of the experiment in `directory`, if it has one."""
    location = read_remote_location(directory)
    return location.url if location else None


def write_remote_location(directory: str, location: RemoteLocation) -> None:
    """Record `location` in `directory` atomically."""
    content = msgspec.json.encode(location) + b"\n"
    paths.write_atomically(os.path.join(directory, LOCATION_FILE), content)
