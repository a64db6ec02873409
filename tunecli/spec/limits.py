"""Size limits of a spec. Each is far above real use, and docs/spec.md states it."""

MAX_BYTES = 2_000_000
#: Keys and values in a file, with aliases expanded.
MAX_VALUES = 200_000
#: Values in one experiment, not counting those under `key_checks.UNLIMITED_SIZE_KEYS`.
MAX_SETTINGS = 5_000
#: A string counts as one more value for each multiple of this length.
CHARACTERS_PER_VALUE = 100
MAX_DEPTH = 50
MAX_EXPRESSION_LENGTH = 2_000
#: Values that one `eval` may compute or process.
MAX_EXPRESSION_STEPS = 100_000
#: Values in the result of one `eval`, which cost more than intermediate values.
MAX_EXPRESSION_RESULT = 10_000
MAX_INTEGER_BITS = 4_096
