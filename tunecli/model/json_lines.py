"""JSON as Ray writes it, with bare NaN and Infinity.

msgspec is faster than `json`, but does not support those values, so `json` is the fallback.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder()


def dumps(value: Any) -> bytes:
    """Encode `value`, which holds only JSON types and structs, as one line without a newline."""
    encoded = _encode_with_msgspec(_encoder.encode, value)
    if encoded is not None:
        return encoded
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def dump_lines(values: Sequence[Any]) -> bytes:
    """Encode each of `values` as one line with a newline."""
    encoded = _encode_with_msgspec(_encoder.encode_lines, values)
    if encoded is not None:
        return encoded
    return b"".join([dumps(value) + b"\n" for value in values])


def loads(line: bytes) -> Any:
    """Decode `line`. Raise ValueError if it is not JSON."""
    try:
        return _decoder.decode(line)
    except msgspec.DecodeError:
        return json.loads(line)


def _encode_with_msgspec(encode: Callable[[Any], bytes], value: Any) -> bytes | None:
    """Return `encode(value)`, or None if that fails or may have lost information."""
    try:
        encoded = encode(value)
    except UnicodeEncodeError:  # Lone surrogates, as in undecodable file names.
        return None
    if b"null" in encoded:  # msgspec writes non-finite numbers as null.
        return None
    return encoded
