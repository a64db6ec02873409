"""PyYAML's safe loader, without the implicit conversions that users do not expect."""

import re
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import yaml

from tunecli.model.serialization import NUMERIC_TEXT_PATTERN
from tunecli.spec.diagnostics import format_for_message
from tunecli.spec.limits import MAX_INTEGER_BITS
from tunecli.spec.trees import compute_fingerprint

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:
    from yaml import CSafeLoader as SafeLoader

_TAG_PREFIX = "tag:yaml.org,2002:"
_SIGN = "[-+\u2212\u2013]?"  # Text from word processors and papers has Unicode minus signs.
_DIGITS = "[0-9][0-9_]*+"
#: By tag, the unquoted scalars that are not strings.
_IMPLICIT_PATTERNS = {
    "bool": "yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "null": "~|null|Null|NULL|",
    "merge": "<<",
    "int": f"{_SIGN}(?:0x[0-9a-fA-F][0-9a-fA-F_]*|0b[01][01_]*|0o[0-7]+|{_DIGITS})",
    "float": rf"{_SIGN}(?:(?:{_DIGITS}\.?[0-9_]*+|\.{_DIGITS})(?:[eE]{_SIGN}[0-9]+)?"
    r"|\.(?:inf|Inf|INF))|\.(?:nan|NaN|NAN)",
}
#: By opening curly quote, the quotes that can close it.
_CLOSING_QUOTES = {
    "\u201c": "\u201d",
    "\u2018": "\u2019",
    "\u201e": "\u201c\u201d",
    "\u201d": "\u201d",
}
#: Matches `(0.9, 0.999)`, `1e-4,` and `64 64`.
_NUMBER_SEQUENCE = rf"\(?{NUMERIC_TEXT_PATTERN}(?:(?:[, ] ?{NUMERIC_TEXT_PATTERN})++,?|,)\)?"
_MISPLACED_UNICODE_SPACE = "^[\xa0\u200b\u202f\u3000\ufeff]|[:-][\xa0\u202f]|[\xa0\u200b\u202f]$"


def make_yaml_error(mark: Any, message: str) -> yaml.MarkedYAMLError:
    """Return an error with `message` at PyYAML's position `mark`."""
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)


class SpecLoader(SafeLoader):
    """Parses `text`. `1e-4` is a number, dates and `12:30` are strings, and `010` is ten."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        None: [
            (_TAG_PREFIX + tag, re.compile(f"(?:{pattern})\\Z"))
            for tag, pattern in _IMPLICIT_PATTERNS.items()
        ]
    }
    yaml_constructors: ClassVar[Any] = {}

    def __init__(self, text: str) -> None:
        super().__init__(text)
        #: The mark and message of each value that may not have been parsed as intended.
        self.notes: list[tuple[Any, str]] = []

    def read_document(self) -> tuple[yaml.Node | None, Any]:
        """Return the root node and value of the only document. Empty documents are skipped."""
        documents = []
        while self.check_node():
            node = self.get_node()
            if node and (node.value != "" or node.tag != _TAG_PREFIX + "null"):
                documents.append(node)
            if len(documents) > 1:
                message = "a second YAML document starts here\nGive each experiment a name instead."
                raise make_yaml_error(documents[1].start_mark, message)
        if not documents:
            return None, None
        return documents[0], self.construct_object(documents[0], deep=True)

    def _construct_node(self, node: yaml.Node) -> Any:
        tag = node.tag.removeprefix(_TAG_PREFIX)
        if isinstance(node, yaml.CollectionNode) and node.flow_style:
            _check_parentheses(node)
        if isinstance(node, yaml.MappingNode) and tag == "map":
            return self._construct_dict(node)
        if isinstance(node, yaml.SequenceNode) and tag in ("seq", "python/tuple"):
            items = [self.construct_object(item, deep=True) for item in node.value]
            return items if tag == "seq" else tuple(items)
        if isinstance(node, yaml.ScalarNode):
            try:
                if tag in ("str", "timestamp", "merge"):
                    return self._construct_string(node)
                if tag == "int":
                    return self._construct_integer(node)
                if tag == "float":
                    return float(re.sub(r"(?i)\.(?=inf|nan)", "", _normalise_number(node.value)))
                if tag == "bool":
                    return self.bool_values[node.value.lower()]
                if tag == "null":
                    return None
            except ValueError, KeyError:
                message = f"{format_for_message(node.value)} is not a valid {tag}"
                raise make_yaml_error(node.start_mark, message) from None
        message = f"the tag {format_for_message(node.tag)} is not supported here"
        raise make_yaml_error(node.start_mark, message)

    def _construct_dict(self, node: yaml.MappingNode) -> dict[Any, Any]:
        """Explicit keys take precedence over merged ones, and earlier merge sources over later."""
        explicit: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        merged_entries = []
        for key_node, value_node in node.value:
            value = self.construct_object(value_node, deep=True)
            if key_node.tag == _TAG_PREFIX + "merge":
                sources = value_node.value if isinstance(value, list) else [value_node]
                for source in reversed(sources):
                    if not isinstance(source, yaml.MappingNode):
                        raise make_yaml_error(source.start_mark, "<< merges mappings only")
                    merged |= self.construct_object(source, deep=True)
                    merged_entries += source.value
                continue
            key = self._construct_key(key_node)
            if value_node.value == "" and not key_node.style and re.match(r"\w+:[^/]", str(key)):
                raise make_yaml_error(
                    key_node.start_mark,
                    f"{format_for_message(key)} needs a space after its colon, "
                    "or quotes if it is one key",
                )
            if key in explicit and compute_fingerprint(explicit[key]) != compute_fingerprint(value):
                message = (
                    f"{format_for_message(key)} is given twice; "
                    f"the last value, {format_for_message(value)}, is used"
                )
                self.notes.append((key_node.start_mark, message))
            explicit[key] = value
        node.value = merged_entries + node.value  # So that `locate_key` finds merged keys.
        return merged | explicit

    def _construct_key(self, node: yaml.Node) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise make_yaml_error(
                node.start_mark,
                "a key must be a string or a number\n"
                "Put quotes around a string that starts with '{'.",
            )
        if node.tag == _TAG_PREFIX + "bool" and node.value.lower() not in ("true", "false"):
            return node.value  # As keys, on, off, yes and no are strings.
        return self.construct_object(node)

    def _construct_string(self, node: yaml.ScalarNode) -> str:
        text: str = node.value
        if node.style or not text:
            return text
        if text[0] in _CLOSING_QUOTES:
            if len(text) < 2 or text[-1] not in _CLOSING_QUOTES[text[0]]:
                message = "curly quotes do not delimit a YAML string\nUse straight quotes."
                raise make_yaml_error(node.start_mark, message)
            self.notes.append((node.start_mark, "curly quotes were read as straight ones"))
            return text[1:-1]
        if not text.isascii():
            match = re.search(_MISPLACED_UNICODE_SPACE, text)
            if match:
                raise make_yaml_error(node.start_mark, f"{match[0][-1]!a} is not a space in YAML")
        if text == "None":
            message = "None is the string 'None'; for no value write null"
            self.notes.append((node.start_mark, message))
        elif re.fullmatch(_NUMBER_SEQUENCE, text):
            message = (
                f"{format_for_message(text)} is a string; "
                "a number is written 1.5, and a list [1, 5]"
            )
            self.notes.append((node.start_mark, message))
        return text

    def _construct_integer(self, node: yaml.ScalarNode) -> int:
        text = _normalise_number(node.value)
        has_base_prefix = re.match(r"[-+]?0[xbo]", text)
        number = int(text, 0 if has_base_prefix else 10)
        if number.bit_length() > MAX_INTEGER_BITS:
            raise ValueError(text)
        # Above 7, octal would give another value. `000` is what YAML makes of `[1,000]`.
        if re.fullmatch(r"[-+]?0[0-9]+", text) and (abs(number) > 7 or text == "000"):
            self.notes.append((node.start_mark, f"{text} was read as the number {number}"))
        return number


SpecLoader.yaml_constructors[None] = SpecLoader._construct_node


def _check_parentheses(node: yaml.CollectionNode) -> None:
    """In a flow collection, YAML splits `(64, 64)` and `max(a, b)` at the comma: reject that."""
    items = node.value
    if isinstance(node, yaml.MappingNode):
        items = chain.from_iterable(node.value)
    unclosed_item = None
    for item in items:
        if not isinstance(item, yaml.ScalarNode) or item.style:
            continue
        balance = item.value.count("(") - item.value.count(")")
        if balance > 0 and item.value != "(":
            unclosed_item = unclosed_item or item
        elif balance < 0 and unclosed_item:
            raise make_yaml_error(
                unclosed_item.start_mark,
                f"YAML ends the value {format_for_message(unclosed_item.value)} at the comma\n"
                "Write a list in [brackets], and put quotes around a string or an expression.",
            )


def _normalise_number(text: str) -> str:
    return text.replace("_", "").replace("\u2212", "-").replace("\u2013", "-")
