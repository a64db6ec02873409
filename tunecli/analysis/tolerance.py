"""`--tolerance`: how much worse than the baseline a config may be."""

import math

from msgspec import Struct

from tunecli.model.errors import TuneError


class Tolerance(Struct, frozen=True):
    """Holds an amount in the metric's units or, if `is_percentage`, relative to the baseline."""

    amount: float
    is_percentage: bool = False

    def allows_loss(self, loss: float, baseline: float) -> bool:
        """Return whether a config may be worse by `loss` than its value `baseline`."""
        limit = self.amount
        if self.is_percentage:
            limit *= abs(baseline) / 100
        return loss <= limit or math.isclose(loss, limit)

    def __str__(self) -> str:
        return f"{self.amount:g}{'%' * self.is_percentage}"


def parse_tolerance(value: str | float | None) -> Tolerance | None:
    """Parse `value`, such as `2%` or `0.5`. Return None for None."""
    if value is None:
        return None
    text = str(value).strip()
    try:
        amount = float(text.removesuffix("%"))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise TuneError(
            f"Cannot parse the tolerance {text!r}. Pass a non-negative amount in the metric's "
            "units, such as 0.5, or a percentage of the baseline, such as 2%."
        )
    return Tolerance(amount, text.endswith("%"))
