"""What the plots share: colours, line styles, and users' labels as plain text."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Entries = list[tuple[Any, Any]]  # a legend's artists and labels

# Where a legend covers no curve or observation.
BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
GREY = "#999999"
# Okabe and Ito's palette for colour-blind readers. Lines and markers differ in form as well.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINES = ("-", "--", "-.", ":")
_MARKERS = "o^sDvPX*"


def colour(position: int) -> str:
    """Return the colour of the series at this position."""
    return _COLOURS[position % len(_COLOURS)]


def line(position: int, shade: int | None = None) -> dict[str, Any]:
    """Return the style of a series drawn as a line, in its own colour or that at `shade`."""
    form = _LINES[position % len(_LINES)]
    return {"color": colour(position if shade is None else shade), "linestyle": form}


def marker(position: int, shade: int | None = None) -> dict[str, Any]:
    """Return the style of a series drawn as points."""
    form = _MARKERS[position % len(_MARKERS)]
    return {"color": colour(position if shade is None else shade), "marker": form}


def plain(label: Any) -> str:
    """Keep Matplotlib from reading a label as mathematics."""
    return str(label).replace("$", r"\$")


def add_legend(owner: Any, entries: Entries, **options: Any) -> None:
    """Give axes or a figure a legend."""
    artists = [artist for artist, _ in entries]
    # Labels are set afterwards, since Matplotlib drops those that start with an underscore.
    legend = owner.legend(artists, ["label"] * len(artists), **{"frameon": False, **options})
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(plain(label))


def get_axes(ax: "Axes | None", figsize: tuple[float, float] = (6.4, 4.2)) -> "Axes":
    """Return the user's axes, or those of a new figure."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=figsize, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax
