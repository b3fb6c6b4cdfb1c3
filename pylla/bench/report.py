"""Keeping Markdown pages and plots in step with a results file."""

import json
import re
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from . import calibration, calibration_tables, tables
from .results import Results

_OPENING = r"^<!-- bench: ([\w-]+) -->\n"
_BLOCK = re.compile(rf"({_OPENING})(?:(?!<!-- bench).*\n)*?(?=<!-- /bench -->)", re.MULTILINE)


def fill(page: Path, results: Results) -> str:
    """The page's text, with each table between its `<!-- bench: name -->` and `<!-- /bench -->`."""

    def block(match: re.Match[str]) -> str:
        # The calibration study has a file of its own, so another must not blank its tables.
        if match[2] in calibration_tables.TABLES and calibration.TABLE not in results:
            return match[0]
        return f"{match[1]}{tables.render(results, match[2])}\n"

    filled, count = _BLOCK.subn(block, text := page.read_text())
    if count != len(re.findall(_OPENING, text, re.MULTILINE)):
        raise ValueError(f"{page} opens a table that no line <!-- /bench --> closes")
    return filled


def update_pages(results: Results, pages: Iterable[Path], write: bool) -> list[Path]:
    """Return the pages that were out of step."""
    stale = {page: text for page in pages if (text := fill(page, results)) != page.read_text()}
    for page, text in stale.items() if write else ():
        page.write_text(text)
    return list(stale)


def update_plots(results: Results, folder: Path, write: bool) -> list[Path]:
    """Return the plots that were out of step. Each carries a digest of the entries it shows."""
    from .plots import PLOTS  # matplotlib is optional

    stale = []
    for name, (source, draw) in PLOTS.items():
        if source not in results:
            continue
        shown = json.dumps([results[source], results.get("roofline")], sort_keys=True)
        path, digest = folder / f"{name}.png", sha256(shown.encode()).hexdigest()
        if path.exists() and digest.encode() in path.read_bytes():
            continue
        stale.append(path)
        if write:
            folder.mkdir(parents=True, exist_ok=True)
            draw(results).savefig(path, dpi=80, metadata={"Comment": digest})
    return stale
