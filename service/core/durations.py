"""Lengths of time, as messages write them."""

_UNITS = ((2 * 86_400, 86_400, "days"), (7200, 3600, "h"), (120, 60, "min"), (0, 1, "s"))


def duration_in_words(seconds: float) -> str:
    """Return a short form, such as "45 s" or "3.5 h". A negative length counts as 0."""
    seconds = max(seconds, 0.0)
    amount, unit = next((seconds / size, unit) for least, size, unit in _UNITS if seconds >= least)
    return f"{amount:.2g} {unit}" if amount < 10 else f"{amount:,.0f} {unit}"
