"""Writes the HTML report: a single file that embeds its data, its scripts and the chart library."""

import base64
import html
import json
import os
import re
from collections.abc import Sequence
from importlib.resources import files

from tunecli.analysis.ranking import Ranking
from tunecli.analysis.records import ProgressTracker
from tunecli.analysis.report_data import build_report_data, serialize_report_data
from tunecli.model.errors import TuneError, import_extra

_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}")


def write_report(
    ranking: Ranking, path: str, filters: Sequence[str] = (), track_progress: ProgressTracker = iter
) -> None:
    """Write the report of `ranking` to `path`. The other arguments are for `build_report_data`.

    Raises:
        TuneError: If `check_report_path` rejects `path`, plotly is missing, or the write fails.
    """
    check_report_path(path)
    data = build_report_data(ranking, filters, track_progress)
    page = render_page(data["title"], serialize_report_data(data))
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as file:
            file.write(page)
    except OSError as error:
        raise TuneError(f"Cannot write the report to {path}: {error.strerror}.") from error


def check_report_path(path: str) -> None:
    """Raise `TuneError` if `path` has another format's extension, or is an existing non-HTML file.

    This protects the input of `analyze --html result.json`, where the report's name is missing.
    """
    extension = os.path.splitext(path)[1].lower()
    if extension in (".html", ".htm"):
        return
    hint = "Pass a name that ends in .html. For PDF, SVG or PNG, use --figure FILE."
    if os.path.isfile(path) and os.path.getsize(path) > 0:
        raise TuneError(
            f"--html {path} exists and is not an .html file, so the report will not replace it. "
            + hint
        )
    if extension:
        raise TuneError(f"--html {path} has the extension {extension}, but writes HTML. {hint}")


def render_page(title: str, serialized_data: str, version: str = "") -> bytes:
    """Return the page as UTF-8.

    Args:
        title: The page's title.
        serialized_data: The output of `serialize_report_data`.
        version: The ETag of the data if a server provides updates, which the page then polls for.
    """
    plotly = import_extra("plotly", "report", "The HTML report")
    assets = files(__package__) / "assets"
    # The import map lets the scripts be ES modules although the page is one file.
    module_urls = {}
    for asset in sorted(assets.iterdir(), key=lambda asset: asset.name):
        if asset.name.endswith(".js"):
            source = asset.read_bytes() + f"//# sourceURL={asset.name}".encode()
            url = "data:text/javascript;base64," + base64.b64encode(source).decode("ascii")
            module_urls[f"report/{asset.name}"] = url
    substitutions = {
        "title": html.escape(title),
        "version": html.escape(version),
        "connect_source": "'self'" if version else "'none'",
        "style": (assets / "report.css").read_text("utf-8"),
        "plotly": (files(plotly) / "package_data" / "plotly.min.js").read_text("utf-8"),
        "data": serialized_data,
        "import_map": json.dumps({"imports": module_urls}),
    }
    template = (assets / "report.html").read_text("utf-8")
    page = _PLACEHOLDER.sub(lambda match: substitutions[match[1]], template)
    return page.encode(errors="replace")
