"""Reading the signature of a user's callable."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inspect import Signature


def get_signature(function: Callable[..., Any]) -> Signature:
    """Return the signature of `function`, whose annotations may name undefined types."""
    from annotationlib import Format
    from inspect import signature

    return signature(function, annotation_format=Format.STRING)
