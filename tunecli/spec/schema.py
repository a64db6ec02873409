"""The JSON Schema of a spec, bundled from the files in schemas/."""

import copy
import json
import os
from collections.abc import Mapping
from functools import cache
from typing import Any

from tunecli.model.package_paths import get_schemas_directory

_FILE_SUFFIX = ".schema.json"
_IS_OPERATOR = {"$ref": "#/$defs/isOperator"}


@cache
def load_schema() -> dict[str, Any]:
    """Return one self-contained schema, with each referenced file as a definition."""
    referenced_names: list[str] = []
    schema = _read_schema_file("spec", referenced_names)
    for name in referenced_names:  # The list grows as files are read.
        definition = _read_schema_file(name, referenced_names)
        definition.pop("$schema", None)
        definition.pop("$id", None)
        schema["$defs"][name] = definition
    return schema


def get_key_schemas() -> dict[str, Any]:
    """Return the schema of each top-level key of an experiment."""
    key_schemas: dict[str, Any] = load_schema()["$defs"]["experiment"]["properties"]
    return key_schemas


def get_setting(spec: Mapping[str, Any], key: str) -> Any:
    """Return the value of `key` in `spec`, else its default in the schema, else None.

    `spec` must have canonical keys, as an experiment's or a manifest's spec does. Raises KeyError
    if `key` is neither in `spec` nor in the schema.
    """
    if key in spec:
        return spec[key]
    return copy.copy(get_key_schemas()[key].get("default"))


@cache
def get_searchable_keys() -> tuple[str, ...]:
    """Return the keys, other than `config`, that may contain search-space operators."""
    key_schemas = get_key_schemas()
    return tuple(key for key in key_schemas if key_schemas[key].get("if") == _IS_OPERATOR)


def is_changeable(key: str) -> bool:
    """Return whether a resume may change `key`: it is a limit, or does not affect results."""
    return bool(get_key_schemas()[key].get("x-changeable"))


def _read_schema_file(name: str, referenced_names: list[str]) -> dict[str, Any]:
    """Read the schema `name`, and add the files that it references to `referenced_names`."""

    def rewrite_reference(subschema: dict[str, Any]) -> dict[str, Any]:
        if "$ref" not in subschema:
            return subschema
        file_name, _, pointer = subschema["$ref"].partition("#")
        target = file_name.removesuffix(_FILE_SUFFIX) or name
        if target == "spec":
            subschema["$ref"] = f"#{pointer}"
            return subschema
        if target not in referenced_names:
            referenced_names.append(target)
        subschema["$ref"] = f"#/$defs/{target}{pointer}"
        return subschema

    with open(os.path.join(get_schemas_directory(), name + _FILE_SUFFIX), "rb") as file:
        schema: dict[str, Any] = json.load(file, object_hook=rewrite_reference)
    return schema
