"""Parses YAML and JSON as editors save them, and finds the source location of a key."""

import json
import re
from contextlib import suppress
from functools import cached_property

import yaml

from tunecli.spec.diagnostics import KeyPath, SourceLocation, SpecError
from tunecli.spec.key_aliases import normalise_key
from tunecli.spec.limits import MAX_BYTES, MAX_DEPTH
from tunecli.spec.yaml_limits import check_limits
from tunecli.spec.yaml_loader import SpecLoader

_JSON_START = re.compile(r'(?:\s|//.*+|/\*(?s:.*?)\*/)*+\{\s*+["/}]')
_JSON_TOKEN = (
    r'"(?:[^"\\\n]|\\.)*+"?'  # A string.
    r"|(?<!:)//.*|/\*(?s:.*?)(?:\*/|\Z)"  # A comment.
    r"|\bNaN\b|\bInfinity\b|\t|\xa0"
)
_YAML_CONSTANTS = {"NaN": ".nan", "Infinity": ".inf"}
_MAX_NOTES = 20
_UNICODE_SPACE = "[\xa0\u2002\u2003\u2007\u2009\u200b\u202f\u3000\ufeff]"
#: The key node and value node of each entry of a mapping, by the key's text.
_EntryIndex = dict[str, tuple[yaml.Node, yaml.Node]]


class Document:
    """The parsed `text` of a spec file, or of a `--set` value if `is_file` is false.

    `label` is the path or option that messages name. Raises SpecError if `text` is invalid.
    """

    def __init__(self, label: str, text: str, is_file: bool = True) -> None:
        self.label = label
        self.notes: list[str] = []
        self._is_file = is_file
        self._text = re.sub(r"\r\n?", "\n", text)
        self._indices_by_node_id: dict[int, _EntryIndex] = {}
        if _JSON_START.match(self._text):
            yaml_text = re.sub(_JSON_TOKEN, _convert_json_token, self._text)
        else:
            yaml_text = _replace_tabs(self._text)
        try:
            check_limits(yaml_text, is_file)
            loader = SpecLoader(yaml_text)
            self._root, self.value = loader.read_document()
        except yaml.MarkedYAMLError as error:
            raise SpecError([self._format_syntax_error(error)]) from None
        except yaml.reader.ReaderError, UnicodeError:
            raise SpecError([self._format_character_error()]) from None
        self.is_empty = self._root is None
        for mark, message in loader.notes[:_MAX_NOTES]:
            self.notes.append(self._get_location(mark.line, mark.column).format_note(message))
        omitted_count = len(loader.notes) - _MAX_NOTES
        if omitted_count > 0:
            message = f"{omitted_count:,} more notes are not shown"
            self.notes.append(SourceLocation(label).format_note(message))

    @classmethod
    def read_file(cls, path: str) -> Document:
        """Read and parse the file `path`. Raises SpecError if it is unreadable or invalid."""
        location = SourceLocation(path)
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            raise SpecError([location.format_error(f"cannot be read: {reason.lower()}")]) from None
        if len(data) > MAX_BYTES:
            raise SpecError([location.format_error(f"a spec may have at most {MAX_BYTES:,} bytes")])
        try:
            return cls(path, data.decode(json.detect_encoding(data)))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            column = error.start - data.rfind(b"\n", 0, error.start)
            message = "this is not UTF-8 or UTF-16 text\nSave the file as UTF-8."
            raise SpecError([SourceLocation(path, line, column).format_error(message)]) from None

    def locate_key(self, path: KeyPath) -> SourceLocation:
        """Return the location of the key at `path`, or of its nearest ancestor in the text."""
        node = self._root
        located_node = self._root
        for key in path:
            if isinstance(node, yaml.SequenceNode) and type(key) is int and key < len(node.value):
                node = node.value[key]
                located_node = node
            elif isinstance(node, yaml.MappingNode):
                entries = self._get_entry_index(node)
                entry = entries.get(str(key)) or entries.get(normalise_key(str(key)))
                if not entry:
                    break
                located_node, node = entry
            else:
                break
        if not located_node:
            return SourceLocation(self.label)
        return self._get_location(located_node.start_mark.line, located_node.start_mark.column)

    def _get_entry_index(self, node: yaml.MappingNode) -> _EntryIndex:
        if id(node) not in self._indices_by_node_id:
            exact = {str(key.value): (key, value) for key, value in node.value}
            normalised = {normalise_key(key): entry for key, entry in exact.items()}
            self._indices_by_node_id[id(node)] = normalised | exact
        return self._indices_by_node_id[id(node)]

    @cached_property
    def _lines(self) -> list[str]:
        return re.split("[\n\x85\u2028\u2029]", self._text)

    def _get_location(self, line_index: int, column_index: int) -> SourceLocation:
        if not self._is_file:
            return SourceLocation(self.label)
        line_index = min(line_index, len(self._lines) - 1)
        return SourceLocation(self.label, line_index + 1, column_index + 1, self._lines[line_index])

    def _format_character_error(self) -> str:
        for line_index, text in enumerate(self._lines):
            match = yaml.reader.Reader.NON_PRINTABLE.search(text)
            if match:
                message = f"the character {match[0]!a} is not allowed in a spec"
                return self._get_location(line_index, match.start()).format_error(message)
        return SourceLocation(self.label).format_error("a \\u escape is an unpaired surrogate")

    def _format_syntax_error(self, error: yaml.MarkedYAMLError) -> str:
        mark = error.problem_mark
        assert mark
        message = str(error.problem)
        if error.context and error.context_mark and self._is_file:
            message += f" ({error.context}, from line {error.context_mark.line + 1})"
        nearby_text = "\n".join(self._lines[max(0, mark.line - 1) : mark.line + 1])
        message = _explain_syntax_error(message, nearby_text)
        return self._get_location(mark.line, mark.column).format_error(message)


def _explain_syntax_error(message: str, nearby_text: str) -> str:
    """Return PyYAML's `message` with a hint, if it or `nearby_text` shows a common mistake."""
    unicode_space = re.search(_UNICODE_SPACE, nearby_text)
    if "```" in nearby_text:
        hint = "Remove the ``` lines, which belong to Markdown."
    elif re.search(r"^[ -]*\t", nearby_text, re.MULTILINE):
        hint = "YAML cannot mix tabs and spaces to indent. Use spaces only."
    elif unicode_space:
        hint = f"There is an invisible character, {unicode_space[0]!a}. Use ASCII spaces."
    elif re.search("[\u2018\u2019\u201c\u201d]", nearby_text) and "curly" not in message:
        hint = "Use straight quotes, not curly ones."
    elif "nesting depth" in message:  # libyaml reads ahead, so its limit can be reached first.
        return f"a spec may be nested at most {MAX_DEPTH} deep"
    elif "mapping values" in message:
        hint = "Check the indentation, and put quotes around a string that contains ': '."
    elif "escape" in message or "hexdecimal" in message:
        hint = "Put single quotes around a string with backslashes."
    elif "expected ','" in message:
        hint = "Close each bracket, and put quotes around a string that contains brackets."
    elif "expected ':'" in message:
        hint = "A key needs a colon and then a space."
    else:
        return message
    return f"{message}\n{hint}"


def _convert_json_token(token: re.Match[str]) -> str:
    """Return the YAML equivalent of a JSON `token` that YAML would parse differently."""
    text = token[0]
    if text in _YAML_CONSTANTS:
        return _YAML_CONSTANTS[text]
    if not text.startswith('"'):  # A comment keeps its width, so source locations stay correct.
        return re.sub(r"[^\n]", " ", text)
    if "\\ud" in text.lower():  # A surrogate pair.
        with suppress(ValueError):
            text = json.dumps(json.loads(text), ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _replace_tabs(text: str) -> str:
    """Replace leading tabs where that is unambiguous: in empty lines, or if only tabs indent."""
    if "\t" not in text:
        return text
    text = re.sub(r"(?m)^[ \t]++(?=#|$)", lambda match: match[0].replace("\t", " "), text)
    if re.search(r"(?m)^ [ \t]*+[^#\n]", text):
        return text
    return re.sub(r"(?m)^\t+", lambda match: "  " * len(match[0]), text)
