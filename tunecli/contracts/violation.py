"""The error that a violated contract raises."""

from tunecli.model.serialization import describe_object, escape_control_characters


class ContractViolation(ValueError):
    """The data at `key` does not match its spec. An empty `key` means the top-level value."""

    def __init__(self, key: str, expected: str, found: str, hint: str = "") -> None:
        super().__init__(key, expected, found, hint)

    def __str__(self) -> str:
        key, expected, found, hint = self.args
        message = f"expected {expected}, found {found}.{hint}"
        if key:
            return f"key {key!r}: {message}"
        return message


def describe_type(value: object) -> str:
    """Return the type name of `value`, followed by the value if it is a string or number."""
    if value is None:
        return "None"
    type_name = get_type_name(type(value))
    if isinstance(value, str | int | float):
        return f"{type_name} {escape_control_characters(describe_object(value)[:40])}"
    return type_name


def get_type_name(class_: type) -> str:
    """Return the name of `class_`, prefixed with its top-level package unless it is built in."""
    library = class_.__module__.partition(".")[0]
    if library in ("builtins", "__main__"):
        return class_.__name__
    return f"{library}.{class_.__name__}"
