"""Reading a W&B sweep file as an experiment, and writing its spec."""

import os
from typing import Any

import yaml

from tunecli.model.errors import TuneError
from tunecli.spec.experiment import Experiment
from tunecli.spec.loader import load_experiments


class _SpecDumper(yaml.SafeDumper):
    """Quotes every string that starts like a number: a spec reads `1e-4` as one, unlike PyYAML."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_string(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    needs_quotes = text == "None" or text.lstrip("+-.")[:1].isdigit() or text.startswith("(")
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "'" if needs_quotes else None)


_SpecDumper.add_representer(str, _represent_string)


def load_sweep(path: str | os.PathLike[str]) -> Experiment:
    """Return the experiment that a W&B sweep file describes. Its `spec` is the equivalent spec.

    Args:
        path: The sweep file.

    Raises:
        TuneError: If the file is invalid, or is a spec and not a sweep.
    """
    experiment = load_experiments([path])[0]
    if not experiment.is_from_sweep:
        raise TuneError(f"{path} is a spec already. A W&B sweep file has 'method' and 'parameters'")
    return experiment


def format_spec(spec: dict[str, Any]) -> str:
    """Return `spec`, which has only JSON types, as YAML that is read back identically."""
    return yaml.dump(
        spec, Dumper=_SpecDumper, sort_keys=False, default_flow_style=None, allow_unicode=True
    )
