"""The runner's copy of the files that a trial writes."""

import math
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tunecli.executors.cluster import changes, transfer
from tunecli.executors.cluster.changes import DirectoryChangeTracker
from tunecli.executors.cluster.transfer import CHUNK_BYTES, CreateEntry, FileChunk


class DirectoryPair:
    def __init__(self, path):
        self.node = Path(path, "node")
        self.runner = Path(path, "runner")
        self.node.mkdir()
        self.runner.mkdir()
        self.tracker = DirectoryChangeTracker(str(self.node), lambda path: False, log_names=["log"])
        self.bytes_sent = 0

    def send_message(self, message):
        if isinstance(message, FileChunk):
            self.bytes_sent += len(message.data)
        transfer.apply_message(str(self.runner), message)

    def write_file(self, name, data, mode="wb"):
        with open(self.node / name, mode) as file:
            file.write(data)

    def sync_files(self, send=None):
        self.tracker.send_changes(send or self.send_message)
        self.tracker.commit_changes(self.send_message)


def read_tree(root):
    def read_entry(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.read_bytes() if path.is_file() else None

    entries = transfer.walk_tree(str(root), lambda path: path == transfer.STAGING_DIRECTORY)
    return {path: read_entry(root / path) for path, _ in entries}


NAMES = st.sampled_from(["a", "b", "a/a", "a/b", "b/a"])
ACTIONS = ["write", "append", "remove", "directory", "link", "rename", "scan", "sync"]
RECREATION = [("directory", "a"), ("write", "a/b"), ("sync", ""), ("write", "b"), ("remove", "a")]
RECREATION += [("scan", ""), ("directory", "a"), ("remove", "b"), ("directory", "b")]


@settings(max_examples=60)
@example([(action, name, "", b"") for action, name in RECREATION])
@given(
    st.lists(st.tuples(st.sampled_from(ACTIONS), NAMES, NAMES, st.binary(max_size=3)), min_size=8)
)
def test_tracker_reproduces_any_sequence_of_changes(steps):
    with tempfile.TemporaryDirectory() as directory:
        pair = DirectoryPair(directory)
        for action, name, other_name, data in steps:
            path = pair.node / name
            with suppress(OSError):
                if action in ("write", "append"):
                    pair.write_file(name, data, f"{action[0]}b")
                elif action == "remove":
                    transfer.remove_path(str(path))
                elif action == "directory":
                    path.mkdir()
                elif action == "link":
                    path.symlink_to(other_name)
                elif action == "rename":
                    path.rename(pair.node / other_name)
            if action == "scan":
                pair.tracker.send_changes(pair.send_message)
            elif action == "sync":
                pair.sync_files()
                assert read_tree(pair.runner) == read_tree(pair.node)
        pair.sync_files()
        assert read_tree(pair.runner) == read_tree(pair.node)


def test_tracker_appends_to_growing_file_and_to_earlier_log(tmp_path):
    pair = DirectoryPair(tmp_path)
    (pair.runner / "log").write_bytes(b"earlier ")
    for _ in range(5):
        pair.write_file("events", b"x" * 1000, "ab")
        pair.write_file("log", b"!", "ab")
        pair.sync_files()
    assert pair.bytes_sent == 5005
    assert read_tree(pair.runner) == {"events": b"x" * 5000, "log": b"earlier !!!!!"}


@pytest.fixture
def single_clock_tick(monkeypatch):
    """Gives all files one modification time, as within one tick of a file system's clock."""
    monkeypatch.setattr(changes, "_CLOCK_TICK_NS", math.inf)
    monkeypatch.setattr(
        changes, "_get_version", lambda status, original=changes._get_version: original(status)[:2]
    )


@pytest.mark.parametrize("in_single_clock_tick", [False, True])
def test_tracker_keeps_old_copy_if_file_is_rewritten_during_read(
    tmp_path, request, in_single_clock_tick
):
    if in_single_clock_tick:
        request.getfixturevalue("single_clock_tick")
    pair = DirectoryPair(tmp_path)
    (pair.node / "saves").mkdir()
    pair.write_file("saves/1", b"good")
    pair.sync_files()
    shutil.rmtree(pair.node / "saves")
    (pair.node / "later").mkdir()
    pair.write_file("later/2", b"a" * 2 * CHUNK_BYTES)

    def rewrite_midway(message):
        pair.send_message(message)
        if isinstance(message, FileChunk) and message.offset == 0:
            pair.write_file("later/2", b"b" * 2 * CHUNK_BYTES)

    pair.sync_files(rewrite_midway)
    assert read_tree(pair.runner) == {"saves": None, "saves/1": b"good", "later": None}
    pair.sync_files()
    assert read_tree(pair.runner) == read_tree(pair.node)


@pytest.mark.usefixtures("single_clock_tick")
def test_tracker_resends_link_recreated_within_clock_tick(tmp_path):
    pair = DirectoryPair(tmp_path)
    for target in ("epoch_1", "epoch_2"):
        (pair.node / "latest").unlink(missing_ok=True)  # Many file systems reuse its inode.
        (pair.node / "latest").symlink_to(target)
        pair.sync_files()
        assert read_tree(pair.runner) == {"latest": target}


CREATORS = {
    "file": Path.touch,
    "directory": Path.mkdir,
    "link": lambda path: path.symlink_to("gone"),
}


@pytest.mark.parametrize(("before", "after"), [("file", "directory"), ("link", "file")])
def test_tracker_resends_entry_whose_type_changes_during_scan(tmp_path, before, after):
    pair = DirectoryPair(tmp_path)
    entry = pair.node / "saves" / "last"
    entry.parent.mkdir()
    CREATORS[before](entry)

    def change_midway(message):
        pair.send_message(message)
        if isinstance(message, CreateEntry) and message.path.endswith("saves"):
            entry.unlink()
            CREATORS[after](entry)

    pair.sync_files(change_midway)
    pair.sync_files()
    assert read_tree(pair.runner) == read_tree(pair.node)
