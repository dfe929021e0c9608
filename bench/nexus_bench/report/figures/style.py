"""The shared plot style, axes layout and serialization.

Figures are narrow enough for a phone or one column of a paper. Margins are fixed in inches, because
a layout engine would draw each figure a second time to measure it.
"""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, Final, NamedTuple, TypeVar

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.markers import CARETDOWN, CARETLEFT, CARETRIGHT, CARETUP
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator

from nexus_bench.report.formatting import select_display_unit
from nexus_bench.text import escape_unprintable

TEXT_COLOR: Final = "#1c2430"
MUTED_COLOR: Final = "#5b6675"
LIGHT_GRAY: Final = "#c9cfd8"
# The colorblind-safe Okabe-Ito palette, followed by three colors from Paul Tol's.
PALETTE: Final = [
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#000000", "#332288", "#999933", "#882255"),
]
_MARKERS: Final = "osD^vP<>hp"

_WIDTH_INCHES: Final = 4.8
_LEGEND_ROW_INCHES: Final = 0.2
_AXIS_TITLE_INCHES: Final = 0.48
_CHARACTERS_PER_LINE: Final = 64
_FONT: Final = "DejaVu Sans"
_RC_PARAMS: Final = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": [_FONT, "Verdana"],
    "text.color": TEXT_COLOR,
    "text.parse_math": False,
    "axes.edgecolor": LIGHT_GRAY,
    "axes.labelcolor": MUTED_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#edf0f4",
    "xtick.color": LIGHT_GRAY,
    "ytick.color": LIGHT_GRAY,
    "xtick.labelcolor": MUTED_COLOR,
    "ytick.labelcolor": MUTED_COLOR,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "svg.fonttype": "none",  # the viewer's fonts may have glyphs that DejaVu Sans lacks
    "svg.hashsalt": "nexus",  # makes element IDs, and so the output, deterministic
}

ArtistStyle = dict[str, Any]  # keyword arguments for an artist
_Series = TypeVar("_Series")


class Plot(NamedTuple):
    """The axes of a finished figure, with its title and caption."""

    axes: Axes
    title: str
    caption: str


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the report's matplotlib style, independent of the user's configuration."""
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def assign_styles(series: Sequence[_Series]) -> dict[_Series, ArtistStyle]:
    """Give each of the first `len(PALETTE)` series a color and a distinct marker."""
    styles = ({"color": c, "marker": m} for c, m in zip(PALETTE, _MARKERS, strict=True))
    return dict(zip(series, styles, strict=False))


def select_styled_series(
    all_series: Sequence[_Series], plotted: Sequence[_Series]
) -> Sequence[_Series]:
    """Return `all_series` if the palette covers it, to keep colors equal across figures."""
    return all_series if len(all_series) <= len(PALETTE) else plotted


def create_axes(height: float, legend: Sequence[tuple[str, Artist]], left: float = 0.62) -> Axes:
    """Create a figure with axes that are `height` inches tall, and `legend` below them."""
    labels = [truncate_label(label, _CHARACTERS_PER_LINE - 6) for label, _ in legend]
    longest = max(map(len, labels), default=0)
    columns = max(1, _CHARACTERS_PER_LINE // (longest + 7))
    bottom_inches = (
        _AXIS_TITLE_INCHES + _LEGEND_ROW_INCHES * math.ceil(len(labels) / columns) + 0.06
    )
    total_inches = bottom_inches + height + 0.08
    figure = Figure(figsize=(_WIDTH_INCHES, total_inches))
    if legend:
        handles = [handle for _, handle in legend]
        figure.legend(
            handles,
            labels,
            loc="lower left",
            ncols=columns,
            frameon=False,
            borderaxespad=0.1,
            columnspacing=1.2,
            handlelength=1.6,
            handletextpad=0.5,
        )
    return figure.add_axes(
        (
            left / _WIDTH_INCHES,
            bottom_inches / total_inches,
            1 - (left + 0.2) / _WIDTH_INCHES,
            height / total_inches,
        )
    )


def label_axis(axis: Axis, title: str, quantity: str, max_value: float) -> None:
    """Set the title and round ticks of `axis`, in the unit that suits `max_value`."""
    unit = select_display_unit(quantity, max_value)
    low, high = (end / unit.size for end in axis.get_view_interval())
    ticks = MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)
    axis.set_ticks([tick * unit.size for tick in ticks if low <= tick <= high])
    has_unit_name = unit.suffix.startswith(" ")
    suffix = "" if has_unit_name else unit.suffix
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value / unit.size:g}{suffix}" if value else "0")
    )
    axis.set_label_text(f"{title} ({unit.suffix.strip()})" if has_unit_name else title)
    axis.grid(True)


def mark_clipped_interval(
    axes: Axes, interval: Sequence[float], position: float, is_vertical: bool, **style: Any
) -> None:
    """Draw an arrowhead at each final limit of `axes` that `interval` extends beyond."""
    low, high = axes.get_ylim() if is_vertical else axes.get_xlim()
    markers = (CARETDOWN, CARETUP) if is_vertical else (CARETLEFT, CARETRIGHT)
    is_clipped = interval[0] < low, interval[1] > high
    for limit, marker in compress(zip((low, high), markers, strict=True), is_clipped):
        point = (position, limit) if is_vertical else (limit, position)
        axes.plot(*point, marker=marker, markersize=6, scalex=False, scaley=False, **style)


def truncate_label(label: str, max_length: int = _CHARACTERS_PER_LINE) -> str:
    """Shorten `label` to `max_length` characters with an ellipsis in the middle."""
    label = escape_unprintable(label)
    return (
        label
        if len(label) <= max_length
        else f"{label[: max_length // 2 - 1]}…{label[-(max_length // 2) :]}"
    )


def render_svg(plot: Plot) -> bytes:
    return _save_figure(plot, "svg", {"Date": None, "Creator": None})


def render_pdf(plot: Plot) -> bytes:
    """Return `plot` as PDF. Characters that the embedded font lacks become code points."""
    glyphs = get_font(findfont(_FONT)).get_charmap()
    for text in plot.axes.figure.findobj(Text):
        if not (content := text.get_text()).isascii():
            text.set_text("".join(c if ord(c) in glyphs else f"<{ord(c):X}>" for c in content))
    return _save_figure(plot, "pdf", {"CreationDate": None})


def _save_figure(plot: Plot, file_format: str, metadata: Mapping[str, None]) -> bytes:
    figure = plot.axes.get_figure(root=True)
    assert figure is not None
    content = io.BytesIO()
    figure.savefig(content, format=file_format, metadata=dict(metadata))
    return content.getvalue()
