"""Makes a report print as the text report, and show as the page in a notebook."""

import html
import sys
from typing import Any

from dryrun import _core, messages


def is_in_notebook() -> bool:
    return "ipykernel" in sys.modules


def _text(report: Any) -> str:
    return _core.render_text(report.SerializeToString())


def _framed_page(report: Any) -> str:
    """A frame keeps the page's styles and scripts apart from the notebook's."""
    from dryrun.reports import page

    source = html.escape(page.render(report.SerializeToString()))
    return f'<iframe srcdoc="{source}" style="width: 100%; height: 48em; border: 0"></iframe>'


messages.Report.__str__ = _text
messages.Report._repr_pretty_ = lambda report, printer, _cycle: printer.text(_text(report))
messages.Report._repr_html_ = _framed_page
