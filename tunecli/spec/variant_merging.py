"""Merging the values of a spec's `variants` into its config."""

import re
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT
from tunecli.spec.diagnostics import Diagnostics, KeyPath, format_path, suggest_name
from tunecli.spec.domains import get_operator_name
from tunecli.spec.schema import get_searchable_keys
from tunecli.spec.trees import (
    MigratedString,
    get_value_at,
    is_mapping,
    merge_at_path,
    merge_keys,
    parse_key_path,
    reject_bracket_index,
)

_MAX_CHECKED_NEW_KEYS = 20


class VariantMerger:
    """Merges variants into `base_config`, and adds their errors and notes to `diagnostics`."""

    def __init__(self, base_config: Any, diagnostics: Diagnostics) -> None:
        self._base_config = base_config
        self._diagnostics = diagnostics
        self._checked_new_keys: set[KeyPath] = set()

    def merge_variant(self, variant: str | None, values: dict[Any, Any]) -> tuple[Any, Any]:
        """Return the config with `values` merged in, and `values` with key paths expanded."""
        config = self._base_config
        if get_operator_name(values) and get_value_at(config, tuple(values)) is ABSENT:
            message = f"variant {variant!r} must give config keys; operators go under them"
            self._diagnostics.add_error(("variants", variant), message)
            values = {}
        path_keys = [key for key in values if re.search(r"[./[]", str(key))]
        overlay = dict(values)
        for key in path_keys:
            del overlay[key]
        if overlay:
            config = merge_keys(config, overlay)
        for key in path_keys:
            try:
                path = parse_key_path(config, key)
                if type(key) is not MigratedString:
                    reject_bracket_index(config, path)
                config = merge_at_path(config, path, values[key])
                overlay = merge_at_path(overlay, path, values[key])
            except TuneError as error:
                message = f"variant {variant!r}: {error}"
                self._diagnostics.add_error(("variants", variant, key), message)
        self._check_new_keys(self._base_config, overlay, ("variants", variant))
        return config, overlay

    def _check_new_keys(self, base: Any, overlay: Any, path: KeyPath) -> None:
        """Warn of a variant's key that is misspelled or meant for tunecli: it has no effect."""
        if not (is_mapping(base) and is_mapping(overlay)):
            return
        for key, item in overlay.items():
            key_path = (*path, key)
            if key in base:
                self._check_new_keys(base[key], item, key_path)
                continue
            config_path = key_path[2:]
            is_at_limit = len(self._checked_new_keys) >= _MAX_CHECKED_NEW_KEYS
            if is_at_limit or config_path in self._checked_new_keys:
                continue
            self._checked_new_keys.add(config_path)
            if len(config_path) == 1 and key in ("config", *get_searchable_keys()):
                hint = "A variant holds config keys only, so it is passed to the trainable"
            else:
                hint = suggest_name(key, base).strip()
            if hint:
                message = f"{format_path(key_path)} is a new key. {hint}"
                self._diagnostics.add_note(key_path, message)
