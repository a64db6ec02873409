"""Errors and notes about a spec, with their source locations."""

import re
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.model.serialization import escape_control_characters

#: Mapping keys and list indices, from the top level of a spec.
KeyPath = tuple[Any, ...]

_MAX_DISPLAYED_MESSAGES = 50
_LINE_WIDTH = 120
#: The user and password of a URL. Digits and a slash after the colon are a port and a path.
_URL_CREDENTIALS = re.compile(
    r"""(:\\?/\\?/[^/:\s]{0,200}+):(?!\d++/)(?:\S{0,2000}|[^/"']{0,2000})@"""
)
_TRUNCATING_REPR = reprlib.Repr(maxstring=80, maxother=80, maxlevel=3)


class SpecError(TuneError):
    """A spec is invalid. `problems` has one message per error, displayed as a paragraph."""

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        paragraphs = self.problems[:_MAX_DISPLAYED_MESSAGES]
        omitted_count = len(self.problems) - len(paragraphs)
        if omitted_count:
            paragraphs.append(f"... and {omitted_count} more")
        return "\n\n".join(paragraphs)


class SourceLocation(Struct, frozen=True):
    """A position in the file `label`, or only a label such as `--set config.lr`."""

    label: str
    #: Line and column are 1-based, and 0 if there is no file.
    line: int = 0
    column: int = 0
    #: The source line.
    text: str = ""

    def format_note(self, message: str) -> str:
        """Return `message`, prefixed with this location."""
        prefix = self.label
        if self.line:
            prefix += f":{self.line}:{self.column}"
        return f"{escape_control_characters(prefix)}: {message}"

    def format_error(self, message: str) -> str:
        """Return `message` with this location, and with the source line after its first line."""
        summary, *hints = message.split("\n")
        lines = [self.format_note(summary)]
        excerpt = self._get_excerpt()
        if excerpt:
            lines.append(f"  {self.line} | {excerpt}")
        return "\n".join(lines + hints)

    def _get_excerpt(self) -> str:
        text = _URL_CREDENTIALS.sub(r"\1:***@", self.text)  # Before truncation can split a URL.
        start = 0
        if len(text) > _LINE_WIDTH:
            column = min(self.column, len(text))
            start = max(0, column - _LINE_WIDTH // 2)
        excerpt = text[start : start + _LINE_WIDTH]
        return escape_control_characters(excerpt.replace("\t", " ").rstrip())


class Diagnostics:
    """Collects the errors and notes of the experiment `name`.

    `locate_key` maps a key path of the spec file to its source location. Without it, messages are
    prefixed with the experiment's name.
    """

    def __init__(
        self, name: str, locate_key: Callable[[KeyPath], SourceLocation] | None = None
    ) -> None:
        self.name = name
        self.notes: list[str] = []
        self._locate_key = locate_key or (lambda path: SourceLocation(f"experiment {name!r}"))
        self._errors: list[tuple[KeyPath, str]] = []
        #: For each key that was moved or overridden, its path in the file or its `--set` location.
        self._origins: dict[KeyPath, KeyPath | SourceLocation] = {}
        #: Whether a replacement config inherits `env` from the previous config.
        self.keeps_env = False

    def copy_without_messages(self) -> Diagnostics:
        """Return a copy that has the same source locations, and no errors or notes."""
        copy = Diagnostics(self.name, self._locate_key)
        copy._origins = dict(self._origins)
        copy.keeps_env = self.keeps_env
        return copy

    def record_origin(self, path: KeyPath, origin: KeyPath | SourceLocation) -> None:
        """Record that the value now at `path` was written at `origin`."""
        if not isinstance(origin, SourceLocation):
            origin = self._find_origin(origin)
        self._origins[path] = origin

    def get_location(self, path: KeyPath) -> SourceLocation:
        """Return the location at which the value now at `path` was written."""
        origin = self._find_origin(path)
        if isinstance(origin, SourceLocation):
            return origin
        return self._locate_key(origin)

    def add_note(self, path: KeyPath, message: str) -> None:
        """Add the warning `message` about `path`, unless it repeats a recent note."""
        note = self.get_location(path).format_note(message)
        if note not in self.notes[-_MAX_DISPLAYED_MESSAGES:]:
            self.notes.append(note)

    def add_error(self, path: KeyPath, message: str) -> None:
        """Add the error `message` about `path`. Its lines after the first are hints."""
        self._errors.append((path, message))

    def get_rejected_keys(self) -> set[Any]:
        """Return the top-level keys that have errors."""
        return {path[0] for path, _ in self._errors if path}

    def format_errors(self) -> list[str]:
        """Return the errors with their locations, in file order."""
        errors = [(self.get_location(path), message) for path, message in self._errors]
        errors.sort(key=lambda error: (error[0].line, error[0].column))
        return [location.format_error(message) for location, message in errors]

    def raise_errors(self) -> None:
        """Raise SpecError if any error was added."""
        if self._errors:
            raise SpecError(self.format_errors())

    def _find_origin(self, path: KeyPath) -> KeyPath | SourceLocation:
        for length in range(len(path), 0, -1):
            origin = self._origins.get(path[:length])
            if isinstance(origin, SourceLocation):
                return origin
            if origin is not None:
                return origin + path[length:]
        return path


def map_collecting_errors[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Apply `function` to all `items`. Their TuneErrors are raised together, as one SpecError."""
    results = []
    messages = []
    for item in items:
        try:
            results.append(function(item))
        except SpecError as error:
            messages += error.problems
        except TuneError as error:
            messages.append(str(error))
    if messages:
        raise SpecError(messages)
    return results


def format_path(path: KeyPath) -> str:
    """Return `path` as `a.b.0`."""
    return escape_control_characters(".".join(map(str, path)))


def format_for_message(value: Any) -> str:
    """Return a truncated `repr` of `value`, with YAML's spelling of null, true and false."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return _TRUNCATING_REPR.repr(value)


def suggest_name(name: Any, known_names: Iterable[Any]) -> str:
    """Return a new line that suggests the closest of `known_names` to `name`, or ""."""
    text = str(name)[:_LINE_WIDTH]
    candidates = [str(candidate) for candidate in known_names]
    completions = [candidate for candidate in candidates if candidate.startswith(f"{text}_")]
    if len(completions) == 1:
        return f"\nDid you mean {completions[0]!r}?"
    return format_name_suggestion(text, candidates).replace(" ", "\n", 1)
