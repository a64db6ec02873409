"""Measuring, padding and truncating text for the columns of a terminal table."""

COLUMN_GAP = "  "


def measure_width(text: str) -> int:
    """Return the number of terminal columns that `text`, without control characters, occupies."""
    if text.isascii():  # This avoids importing rich, which a dry run does not otherwise need.
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def pad_text(text: str, width: int, align_right: bool = False) -> str:
    """Pad `text` with spaces to `width`, on the left if `align_right`. Wider text is unchanged."""
    padding = " " * (width - measure_width(text))
    if align_right:
        return padding + text
    return text + padding


def truncate_text(text: str, width: int, ellipsis: str, keep_end: bool) -> str:
    """Shorten `text` to `width` by replacing its end, or with `keep_end` its middle, by `ellipsis`.

    Names, paths, lists and numbers with a common prefix differ only at their ends.
    """
    if measure_width(text) <= width:
        return text
    suffix = text[-width:] if keep_end else ""
    while measure_width(suffix) > width // 2:
        suffix = suffix[1:]
    prefix = text[:width]
    while measure_width(prefix + suffix) >= width:
        prefix = prefix[:-1]
    return prefix + ellipsis + suffix
