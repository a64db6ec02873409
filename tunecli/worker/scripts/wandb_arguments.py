"""The placeholders that pass a config exactly as the macros of a W&B sweep's `command` do."""

import json
from typing import Any

#: The arguments for one top-level key and its value, which is formatted by `str`.
_TEMPLATES = {
    "wandb_args": ("--{}={}",),
    "wandb_args_no_boolean_flags": ("--{}={}",),
    "wandb_args_no_hyphens": ("{}={}",),
    "wandb_args_no_equals": ("--{0}", "{1}"),
    "wandb_args_append_hydra": ("+{}={}",),
    "wandb_args_override_hydra": ("++{}={}",),
}
PLACEHOLDERS = (*_TEMPLATES, "wandb_args_json")


def format_wandb_arguments(placeholder: str, config: dict[str, Any]) -> list[str]:
    """Return the arguments that `placeholder`, one of `PLACEHOLDERS`, expands to for `config`."""
    if placeholder == "wandb_args_json":
        return [json.dumps(config)]
    arguments = []
    for key, value in config.items():
        if placeholder == "wandb_args_no_boolean_flags" and isinstance(value, bool):
            if value:
                arguments.append(f"--{key}")
        else:
            arguments += [template.format(key, value) for template in _TEMPLATES[placeholder]]
    return arguments
