"""Seeds that depend only on their purpose, not on the sequence of calls or on resumes."""

from hashlib import blake2b


def derive(seed: int, *purpose: str | int) -> int:
    """Return a 64-bit seed that is the same for equal arguments, in any process.

    Args:
        seed: The experiment's seed.
        *purpose: Values that identify the use, as in `derive(seed, "pbt", trial_index, counter)`.
    """
    encoded_arguments = ascii((seed, *purpose)).encode()
    return int.from_bytes(blake2b(encoded_arguments, digest_size=8).digest())
