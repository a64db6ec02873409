"""The short titles that terminal tables give to columns, and the keys that they stand for."""

from collections.abc import Iterable, Sequence

from tunecli.model.errors import TuneError

#: The titles in the status table, with the corresponding keys of `analyze`.
_LABELS_BY_TITLE = {"trial": "id", "iter": "iterations", "why": "reason"}


def shorten_titles(keys: Sequence[str]) -> list[str]:
    """Return the last component of each of the paths `keys`, if that identifies it."""
    leaf_names = [key.rpartition("/")[2] for key in keys]
    titles = []
    for key, leaf_name in zip(keys, leaf_names, strict=True):
        is_ambiguous = leaf_name.isdigit() or leaf_names.count(leaf_name) > 1
        titles.append(key if is_ambiguous else leaf_name)
    return titles


def find_key_for_title(title: str, keys: Iterable[str]) -> str | None:
    """Return the one of the paths `keys`, or the label, that a table titles `title`.

    Returns None if there is none. Raises TuneError if several keys end in `title`.
    """
    matches = sorted({key for key in keys if key.rpartition("/")[2] == title})
    if len(matches) > 1:
        raise TuneError(f"{title!r} could be {' or '.join(matches)}. Give the complete key")
    if matches:
        return matches[0]
    return _LABELS_BY_TITLE.get(title)
