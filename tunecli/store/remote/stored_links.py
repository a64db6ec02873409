"""Symbolic links in object storage, which has none: each is stored as a marker object."""

import hashlib
import os
import re
from collections.abc import Iterable

from tunecli.store import file_tree
from tunecli.store.remote.filesystem import RemoteDirectory

_MARKER_PATTERN = re.compile(r"\.tune_link_[0-9a-f]{32}")


def get_marker_name(link_name: str) -> str:
    """Return the name of the marker beside `link_name`. A digest keeps it within NAME_MAX."""
    parent, base_name = os.path.split(link_name)
    digest = hashlib.sha256(os.fsencode(base_name)).hexdigest()[:32]
    return os.path.join(parent, f".tune_link_{digest}")


def is_marker(name: str) -> bool:
    """Return whether the stored object `name` stands for a link."""
    return bool(_MARKER_PATTERN.fullmatch(os.path.basename(name)))


def encode_marker(link_name: str, target: str) -> bytes:
    """Return a marker's contents: the base name of `link_name`, a NUL byte, and `target`."""
    return os.fsencode(f"{os.path.basename(link_name)}\0{target}")


def read_links(remote: RemoteDirectory, names: Iterable[str]) -> dict[str, str]:
    """Return the target of each link that has a marker among `names`, by the link's name."""
    links = {}
    for name in filter(is_marker, names):
        base_name, _, target = os.fsdecode(remote.read_file(name) or b"").partition("\0")
        if target and "\0" not in target and "/" not in base_name and base_name.strip("."):
            links[os.path.join(os.path.dirname(name), base_name)] = target
    return links


def create_links(directory: str, links: dict[str, str]) -> None:
    """Create `links` under `directory`. Call it last, so that no download goes through a link."""
    real_directory = os.path.realpath(directory)
    for name, target in links.items():
        path = os.path.join(directory, name)
        if file_tree.is_within(os.path.realpath(os.path.dirname(path)), real_directory):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file_tree.create_link(target, path)
