import textwrap

import pytest

from tunecli.spec.diagnostics import SpecError
from tunecli.spec.loader import load_experiments


@pytest.fixture
def load_spec(tmp_path, monkeypatch):
    """Load text or bytes as a spec file, and return its first experiment."""
    monkeypatch.chdir(tmp_path)

    def load_spec(content, *overrides, name="spec.yaml"):
        data = (
            textwrap.dedent(content).lstrip("\n").encode() if isinstance(content, str) else content
        )
        (tmp_path / name).write_bytes(data)
        return load_experiments([name], overrides)[0]

    return load_spec


@pytest.fixture
def get_spec_error(load_spec):
    """Load a spec like `load_spec`, and return the message of its SpecError."""

    def get_spec_error(*args, **options):
        with pytest.raises(SpecError) as raised:
            load_spec(*args, **options)
        return str(raised.value)

    return get_spec_error
