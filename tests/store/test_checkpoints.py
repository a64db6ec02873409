import os
from pathlib import Path

from tunecli.store import checkpoints


def test_sync_checkpoint_tolerates_concurrent_deletion(tmp_path, monkeypatch):
    directory = tmp_path / "checkpoint_000001"
    directory.mkdir()
    (directory / "weights").touch()
    (directory / "loop").symlink_to("loop")
    real_open = os.open
    opened = []

    def delete_and_open(path, flags):
        if path == str(directory / "weights"):
            os.unlink(path)
        opened.append(path)
        return real_open(path, flags)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", delete_and_open)
        checkpoints.sync_checkpoint(str(directory))
    assert set(map(Path, opened)) == {
        tmp_path,
        directory,
        directory / "weights",
        directory / "loop",
    }
