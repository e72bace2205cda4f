"""Write the page."""

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment, PackageLoader

from pipelines.experiments.findings import Chart
from pipelines.project.layout import Project
from pipelines.report.figures import files_of
from pipelines.report.sections import TaskSection, of_task
from registry.backend import Backend
from registry.errors import InputError
from registry.files import check_ours, read_at_most, write_file

# MLflow shows the page in a sandboxed frame, where following a link to "#id" would leave it.
_SCRIPT = (
    "for (const link of document.querySelectorAll('nav a')) link.onclick = () => "
    "{ document.getElementById(link.dataset.to).scrollIntoView(); return false; };"
)


def figures_of(page: Path) -> Path:
    """The folder for a page's figures."""
    return page.with_name(f"{page.stem}-figures")


def write_page(path: Path, title: str, sections: Sequence[TaskSection]) -> None:
    """Write the report as one file, which fetches nothing, and each figure again for print."""
    check_ours(path, "a report", lambda old: b"<title>Time vectors: " in read_at_most(old, 1000))
    if path.suffix.lower() not in ("", ".html", ".htm"):
        raise InputError(f"The report is a page, so name it {path.stem}.html. Its figures go beside it as PDF and SVG.")
    templates = Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    folder = figures_of(path)
    folder.mkdir(parents=True, exist_ok=True)
    names = Counter[str]()

    def image(figure: Chart, section: str) -> str:
        files = files_of(figure)
        name = re.sub(r"\W+", "-", f"{section} {figure.title}".lower()).strip("-")[:80]
        names[name] += 1
        for form in files.keys() - {"png"}:
            write_file(folder / f"{name}{f'-{names[name]}' if names[name] > 1 else ''}.{form}", files[form])
        return f"data:image/png;base64,{b64encode(files['png']).decode()}"

    templates.filters["image"] = image
    script = {"script": _SCRIPT, "script_hash": b64encode(sha256(_SCRIPT.encode()).digest()).decode()}
    write_file(path, templates.get_template("page.jinja").render(title=title, sections=sections, **script).encode())


def write_report(project: Project, path: Path, backend: Backend) -> None:
    """Write the page for all of a project's tasks."""
    sections = [of_task(project, entry, backend) for entry in project.params.tasks]
    write_page(path, project.params.domain, sections)
