"""What `@check_specs` adds to a call whose input is a batch of ten tensors.

Usage: python benchmarks/contracts.py. Exits 1 if a check costs 20 microseconds or more.
"""

import sys
import time
from importlib import import_module
from importlib.util import find_spec
from timeit import repeat

from tunecli.contracts import ModelSpec, TensorSpec, check_specs

LIMIT_US = 20
CALL_COUNT = 5000
KEYS = [f"tensor_{index}" for index in range(10)]


def build_batch_spec(dtype):
    return ModelSpec({key: TensorSpec("b, h", h=4, dtype=dtype) for key in KEYS})


class Model:
    def __init__(self, dtype):
        self.dtype = dtype
        self.stored = build_batch_spec(dtype)

    @property
    def rebuilt(self):
        return build_batch_spec(self.dtype)

    def call_unchecked(self, batch):
        return batch

    with_stored_spec = check_specs("stored")(call_unchecked)
    with_rebuilt_spec = check_specs("rebuilt")(call_unchecked)


def time_call_us(method, batch):
    seconds = min(
        repeat(lambda: method(batch), timer=time.process_time, number=CALL_COUNT, repeat=7)
    )
    return seconds / CALL_COUNT * 1e6


def main():
    max_check_us = 0
    for library in map(import_module, filter(find_spec, ["numpy", "torch"])):
        model = Model(library.float32)
        batch = {key: library.zeros((32, 4), dtype=library.float32) for key in KEYS}
        unchecked_us = time_call_us(model.call_unchecked, batch)
        check_us = time_call_us(model.with_stored_spec, batch) - unchecked_us
        rebuilt_us = time_call_us(model.with_rebuilt_spec, batch) - unchecked_us
        print(
            f"{library.__name__:6} {check_us:5.1f} µs a check; "
            f"{rebuilt_us:5.1f} µs if a property also builds the spec for every call"
        )
        max_check_us = max(max_check_us, check_us)
    return max_check_us >= LIMIT_US


if __name__ == "__main__":
    sys.exit(main())
