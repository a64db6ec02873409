"""Validates a trial's config, resolves the aliases of its keys, and tracks which keys were used."""

import math
from collections.abc import Iterator
from typing import Any

from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.model.keys import normalize_key
from tunecli.model.serialization import format_value
from tunecli.rl.config_keys import KNOWN_KEYS, get_settings_by_key
from tunecli.rl.key_effects import RLLIB_ONLY_PATTERNS, is_rllib_only
from tunecli.rl.value_parsers import InvalidValueError

#: The top-level keys whose values are mappings of further keys, such as `model`.
_GROUP_KEYS = frozenset(
    key.partition("/")[0] for key in (*KNOWN_KEYS, *RLLIB_ONLY_PATTERNS) if "/" in key
)


class ConfigReader:
    """Gives access to the parsed values of `config` for `algorithm`, by `Setting.name`.

    A key counts as applied once `consume_value` has been called for its setting. If `algorithm` is
    not one of SB3's, `similar_algorithm` is the SB3 algorithm whose settings it shares.

    Raises:
        TuneError: If a key is unknown, a value is invalid, or two aliases have different values.
    """

    def __init__(self, algorithm: str, config: dict[str, Any], similar_algorithm: str = "") -> None:
        self.algorithm = algorithm
        self._settings = get_settings_by_key(similar_algorithm or algorithm)
        self._values: dict[str, Any] = {}
        #: By setting name, the aliases that `config` uses.
        self._user_keys: dict[str, list[str]] = {}
        #: An ordered set.
        self._unapplied_keys: dict[str, None] = {}
        for key, value in flatten_groups(config):
            self._add_key(key, value)

    def peek_value(self, name: str) -> Any:
        """Return the value of the setting `name`, or None, without marking it as applied."""
        return self._values.get(name)

    def consume_value(self, name: str, default: Any = None) -> Any:
        """Return the value of the setting `name`, or `default`, and mark it as applied."""
        for key in self._user_keys.get(name, ()):
            self._unapplied_keys.pop(key, None)
        return self._values.get(name, default)

    def get_user_key(self, name: str) -> str:
        """Return the alias with which the user set the setting `name`, or `name` if it is unset."""
        if name not in self._user_keys:
            return name
        return self._user_keys[name][0]

    def reject_combination(self, name: str, *other_names: str) -> None:
        """Raise `TuneError` if the setting `name` is set together with any of `other_names`."""
        for other_name in other_names:
            if name in self._values and other_name in self._values:
                raise _make_conflict_error(self.get_user_key(name), self.get_user_key(other_name))

    def get_unapplied_keys(self) -> list[str]:
        """Return the user's keys that have not been applied so far, in the config's order."""
        return list(self._unapplied_keys)

    def _add_key(self, key: str, value: Any) -> None:
        setting = self._settings.get(key)
        if setting is None:
            if key not in KNOWN_KEYS and not is_rllib_only(key):
                hint = self._format_key_suggestion(key)
                raise TuneError(f"{self.algorithm} has no config key {key!r}.{hint}")
            self._unapplied_keys[key] = None
            return
        if value is None:
            # Null selects the default, except where RLlib gives it a meaning.
            if setting.name == "max_grad_norm":
                value = math.inf
            elif key.endswith("fcnet_activation"):
                value = "linear"
            else:
                return
        try:
            value = setting.parse(value)
        except InvalidValueError as expected:
            actual = repr(value) if isinstance(value, str) else format_value(value)
            raise TuneError(
                f"config key {key!r} of {self.algorithm} must be {expected}, not {actual}"
            ) from None
        if self._values.setdefault(setting.name, value) != value:
            raise _make_conflict_error(self.get_user_key(setting.name), key)
        self._user_keys.setdefault(setting.name, []).append(key)
        self._unapplied_keys[key] = None

    def _format_key_suggestion(self, key: str) -> str:
        """Suggest the same key in another group if there is one, and otherwise a similar key."""
        supported_keys = self._settings
        for supported_key in supported_keys:
            if supported_key.split("/")[-1] == key.split("/")[-1]:
                return f" Did you mean {supported_key!r}?"
        rllib_only_keys = [pattern for pattern in RLLIB_ONLY_PATTERNS if "*" not in pattern]
        return format_name_suggestion(key, [*supported_keys, *_GROUP_KEYS, *rllib_only_keys])


def _make_conflict_error(first_key: str, second_key: str) -> TuneError:
    return TuneError(
        f"config keys {first_key!r} and {second_key!r} control the same setting. Keep one of them."
    )


def flatten_groups(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the items of a trial's `config`, with the items of each group under `group/key`."""
    for name, value in config.items():
        key = normalize_key(str(name))
        if key not in _GROUP_KEYS:
            yield key, value
        elif isinstance(value, dict):
            for nested_key, nested_value in value.items():
                yield f"{key}/{nested_key}", nested_value
        elif value is not None:
            raise TuneError(f"config key {key!r} must be a mapping, not {format_value(value)}")
