"""Expanding a command's placeholders. Values are never split, and never expanded again."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.model.keys import ABSENT, flatten_dict, get_nested
from tunecli.worker.scripts import arguments, wandb_arguments

#: These expand to the complete config, in any number of arguments.
MULTI_ARGUMENT_PLACEHOLDERS = ("args", "overrides", *wandb_arguments.PLACEHOLDERS)

#: `${NAME}` is not a placeholder: it belongs to a shell, or to Hydra.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")
#: Doubled braces are unescaped only in a word with `{{`, since JSON may have `}}` but never `{{`.
_PLACEHOLDER_OR_ESCAPE = re.compile(r"\{\{|\}\}|\$\{[^{}]+\}|\{([^{}]+)\}")
#: Other text in braces, such as JSON or an awk program, is not reported as a misspelled key.
_KEY_SYNTAX = re.compile(r"[^\W\d][\w./-]*+(:[.\d]*+[defgs%])?")
_MAX_LISTED_NAMES = 30
_VARIABLE_PREFIX = "envvar:"


def find_placeholders(words: Iterable[str]) -> set[str]:
    """Return the text of every `{...}` in `words`, without the braces."""
    names = set()
    for word in words:
        for match in _select_pattern(word).finditer(word):
            if match[1]:
                names.add(match[1])
    return names


def expand_placeholders(
    words: Iterable[str],
    config: dict[str, Any],
    builtin_values: Mapping[str, str],
    bool_args: str | None = None,
) -> list[str]:
    """Return the arguments that `words` expand to for one trial.

    Args:
        words: The command, already split.
        config: The trial's config, in JSON types.
        builtin_values: `trial_dir`, `seed` and so on. A config key of the same name overrides one.
        bool_args: How `{args}` passes a boolean.

    Raises:
        TuneError: A placeholder is unknown, or a value cannot be passed as an argument.
    """

    def replace_match(match: re.Match[str]) -> str:
        name = match[1]
        if name is None:
            if match[0].startswith("$"):
                return match[0]
            return match[0][0]  # `{{` or `}}`.
        if name in MULTI_ARGUMENT_PLACEHOLDERS:
            raise TuneError(
                f"{{{name}}} expands to several arguments, so it must be a word by itself"
            )
        if name.startswith(_VARIABLE_PREFIX):
            return _get_variable(name.removeprefix(_VARIABLE_PREFIX))
        value = get_nested(config, name, builtin_values.get(name, ABSENT))
        if value is not ABSENT:
            return arguments.format_argument(value)
        if _KEY_SYNTAX.fullmatch(name):
            known_names = [*flatten_dict(config), *builtin_values, *MULTI_ARGUMENT_PLACEHOLDERS]
            raise _make_unknown_placeholder_error(name, known_names)
        return match[0]

    argv: list[str] = []
    for word in words:
        if word == "{args}":
            argv.extend(arguments.format_options(config, bool_args))
        elif word == "{overrides}":
            argv.extend(arguments.format_overrides(config))
        elif word[1:-1] in wandb_arguments.PLACEHOLDERS and word[0] + word[-1] == "{}":
            argv.extend(wandb_arguments.format_wandb_arguments(word[1:-1], config))
        else:
            argv.append(_select_pattern(word).sub(replace_match, word))
    for argument in argv:
        _check_argument(argument)
    return argv


def get_constant_prefix(words: Iterable[str], spec_dir: str) -> list[str]:
    """Return the leading `words` that are the same in every trial, with `spec_dir` expanded."""
    prefix = []
    for word in words:
        if find_placeholders([word]) - {"spec_dir"} or "\0" in word:
            break
        prefix += expand_placeholders([word], {}, {"spec_dir": spec_dir})
    return prefix


def _get_variable(name: str) -> str:
    if name not in os.environ:
        raise TuneError(f"the command needs the environment variable {name}, which is not set")
    return os.environ[name]


def _select_pattern(word: str) -> re.Pattern[str]:
    return _PLACEHOLDER_OR_ESCAPE if "{{" in word else _PLACEHOLDER


def _make_unknown_placeholder_error(name: str, known_names: list[str]) -> TuneError:
    hint = format_name_suggestion(name, known_names)
    if not hint:
        hint = f" The placeholders are: {', '.join(known_names[:_MAX_LISTED_NAMES])}."
    return TuneError(
        f"{{{name}}} is not in the config.{hint}\nFor literal braces, write {{{{{name}}}}}."
    )


def _check_argument(argument: str) -> None:
    try:
        is_valid = b"\0" not in os.fsencode(argument)
    except UnicodeEncodeError:
        is_valid = False
    if not is_valid:
        raise TuneError(
            f"the argument {argument[:80]!a} has a character that is invalid on a command line. "
            "Pass the value in {config_file}"
        )
