import re
from pathlib import Path

import tunecli


def test_exports_match_type_stub():
    stub = Path(tunecli.__file__).with_suffix(".pyi").read_text()
    declared_names = re.findall(r"^from \S+ import (\w+)", stub, re.MULTILINE)
    assert sorted(declared_names) == sorted(tunecli.__all__)
    assert all(getattr(tunecli, name) is not None for name in declared_names)
