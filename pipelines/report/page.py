"""Write the page."""

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, Template
from markupsafe import Markup, escape

from pipelines.experiments.findings import Chart, Finding
from pipelines.report.terms import terms_in
from registry.errors import InputError
from registry.store.files import check_ours, read_at_most, write_file

# MLflow shows the page in a sandboxed frame, where following a link to "#id" would leave it.
_SCRIPT = (
    "for (const link of document.querySelectorAll('nav a')) link.onclick = () => "
    "{ document.getElementById(link.dataset.to).scrollIntoView(); return false; };"
)


class Advice(NamedTuple):
    """What to do, and the commands that do it."""

    sentence: str
    commands: list[str]


class TaskSection(NamedTuple):
    """One task's part of the page."""

    name: str
    standing: str
    advice: Advice | None
    findings: Sequence[Finding]
    experiments: Sequence[Finding] = ()
    methods: Finding | None = None
    alerts: Sequence[str] = ()
    """These take the place of the advice."""


def figures_of(page: Path) -> Path:
    """The folder for a page's figures."""
    return page.with_name(f"{page.stem}-figures")


def write_page(path: Path, title: str, sections: Sequence[TaskSection]) -> None:
    """Write the report as one file, and each figure again for print."""
    check_ours(path, "a report", lambda old: b"<title>Time vectors: " in read_at_most(old, 1000))
    if path.suffix.lower() not in ("", ".html", ".htm"):
        raise InputError(f"The report is a page, so name it {path.stem}.html. Its figures go beside it as PDF and SVG.")
    figures_of(path).mkdir(parents=True, exist_ok=True)
    write_file(path, render(title, sections, figures_of(path)))


def render(title: str, sections: Sequence[TaskSection], folder: Path | None = None) -> bytes:
    """The page, which fetches nothing. Its figures are also written to the folder, if there is one."""
    names = Counter[str]()

    def image(figure: Chart, section: str) -> str:
        from pipelines.report.figures import files_of

        files = files_of(figure, for_print=bool(folder))
        name = re.sub(r"\W+", "-", f"{section} {figure.title}".lower()).strip("-")[:80]
        names[name] += 1
        for form in files.keys() - {"png"} if folder else ():
            write_file(Path(folder or "", f"{name}{f'-{names[name]}' if names[name] > 1 else ''}.{form}"), files[form])
        return f"data:image/png;base64,{b64encode(files['png']).decode()}"

    script = {"script": _SCRIPT, "script_hash": b64encode(sha256(_SCRIPT.encode()).digest()).decode()}
    return _template().render(title=title, sections=sections, image=image, **script).encode()


@cache
def _template() -> Template:
    templates = Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    templates.filters["prose"] = lambda text: Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
    templates.filters["terms"] = lambda html: terms_in(re.sub("<[^>]*>", " ", html))
    return templates.get_template("page.jinja")
