"""Finding `{latest_checkpoint}`, the newest complete entry of a script's `{checkpoint_dir}`."""

import json
import os
import re
from pathlib import Path

from tunecli.worker.scripts.checkpoint_files import get_series, is_log_file, list_files

_TEMPORARY_NAME = re.compile(r"\..*|(tmp|temp)[-_.].*|.*[-_.](tmp|temp|part|partial|lock)\b.*")
_LAST_NAME = re.compile(r"(.*[-_.])?(last|latest)([-_.].*)?")
_CHECKPOINT_NAME = re.compile(r"checkpoint-\d+|.*\.ckpt")
_WEIGHTS_NAME = re.compile(r".*(ckpt|checkpoint|epoch|step).*|.*\.(pth?|tar|keras|h5|npz|pkl|zip)")
_METADATA_SUFFIXES = (".json", ".yaml", ".yml", ".txt", ".md", ".png")
_ZIP_START = b"PK\x03\x04"
#: The Transformers `Trainer` writes one of these files, and then `_TRAINER_STATE` last.
_TRAINER_FILES = ("training_args.bin", "model.safetensors", "adapter_model.safetensors")
_TRAINER_STATE = "trainer_state.json"


def find_latest_checkpoint(directory: str) -> str | None:
    """Return the path within `directory` from which a script should resume, or None.

    `last.ckpt` and similar names come first, and names with `best` last. Within a numbered series,
    such as `checkpoint-N`, the highest number is the newest.
    """
    times: dict[str, int] = {}
    for name, state in list_files(directory).items():
        entry = _get_entry(name)
        if not (is_log_file(name) or _TEMPORARY_NAME.fullmatch(os.path.basename(entry))):
            times[entry] = max(times.get(entry, 0), state.modified_ns)
    entries_by_series: dict[str, list[str]] = {}
    for entry in sorted(times, key=_get_numbers):
        entries_by_series.setdefault(get_series(entry), []).append(entry)
    candidates = []
    for entries in entries_by_series.values():
        paths = [Path(directory, entry) for entry in entries]
        for index in reversed(range(len(entries))):
            if _is_complete(paths[index], paths[max(index - 1, 0)]):
                candidates.append(entries[index])
                break
    if not candidates:
        return None
    return max(candidates, key=lambda entry: (_get_priority(entry), times[entry]))


def _get_entry(name: str) -> str:
    """Return the checkpoint to which the file `name` belongs. Lightning nests its `.ckpt` files."""
    parts = name.split(os.sep)
    for index, part in enumerate(parts):
        if _CHECKPOINT_NAME.fullmatch(part):
            return os.path.join(*parts[: index + 1])
    return parts[0]


def _get_numbers(entry: str) -> list[float]:
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", entry)]


def _get_priority(entry: str) -> tuple[bool, ...]:
    name = os.path.basename(entry).lower()
    is_last = bool(_LAST_NAME.fullmatch(name))
    return (
        is_last or bool(_WEIGHTS_NAME.fullmatch(name)),
        not name.endswith(_METADATA_SUFFIXES),
        is_last,
        "best" not in name,
    )


def _is_complete(path: Path, previous_path: Path) -> bool:
    """Return whether `path` was saved to its end. `previous_path` is its predecessor, or itself."""
    if not path.is_dir():
        return _is_complete_file(path)
    names = list_files(str(path))
    if previous_path.is_dir() and names.keys() < list_files(str(previous_path)).keys():
        return False
    is_from_trainer = path.name.startswith("checkpoint-") and names.keys() & _TRAINER_FILES
    if is_from_trainer and _TRAINER_STATE not in names:
        return False
    # A directory may have an empty marker file, so only files with a suffix must have content.
    return all(_is_complete_file(path / name) for name in names if Path(name).suffix)


def _is_complete_file(path: Path) -> bool:
    import zipfile

    try:
        with open(path, "rb") as file:
            start = file.read(len(_ZIP_START))
        if path.suffix == ".json":
            json.loads(path.read_bytes())
    except OSError, ValueError:
        return False
    if start == _ZIP_START:  # torch.save, Keras and numpy write the archive's index last.
        return zipfile.is_zipfile(path)
    return bool(start)
