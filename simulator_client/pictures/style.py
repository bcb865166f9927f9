"""What the pictures share. Matplotlib is optional, so it is imported only to draw."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from service.core.errors import InvalidInputError
from service.core.specs import TaskSpec

LEGEND_BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
_IMAGE_ENDINGS = (".png", ".svg", ".pdf")


def check_image_format(path: Path, *other_endings: str) -> None:
    """Refuse an image that cannot be drawn. The message also offers `other_endings`."""
    if path.suffix.lower() not in _IMAGE_ENDINGS:
        endings = ", ".join((*_IMAGE_ENDINGS, *other_endings))
        raise InvalidInputError(
            "unknown_image_format", f"--draw {path} must end in one of {endings}"
        )
    if not find_spec("matplotlib"):
        advice = "".join(f", or draw to a {ending} file" for ending in other_endings)
        raise InvalidInputError("no_matplotlib", f"images need matplotlib: install it{advice}")


@contextmanager
def figure(**options: Any) -> Iterator[Any]:
    """Yield a figure in which names are never formulas, and may have letters the font lacks."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield Figure(**options)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def common_types(tasks: Sequence[TaskSpec], most: int) -> dict[str, str]:
    """Map each task's id to its type, or to "other" if that is not among the `most` commonest."""
    common = dict(Counter(task.type for task in tasks).most_common(most))
    return {t.id: t.type if t.type and t.type in common else "other" for t in tasks}


def colour(number: int) -> tuple[float, float, float, float]:
    """Return a type's colour: the palette's ten dark colours first, and then its light ones."""
    from matplotlib import colormaps

    return colormaps["tab20"](2 * number % 20 + number // 10)
