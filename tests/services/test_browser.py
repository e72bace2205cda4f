"""What a newcomer sees, in a real browser."""

import pytest
from playwright.sync_api import expect

from benchmarks.servers import free_port, running
from registry import Registry
from tests import projects

pytestmark = pytest.mark.services
expect.set_options(timeout=60_000)


def test_the_ui_leads_from_a_series_to_a_periods_version_and_run_and_the_report_renders(page, bases, reg, tmp_path):
    lm = {"periods": ["2012", "2014"], "experiments": ["similarity", "layers"]}
    project, port = projects.run_stages(projects.write(tmp_path, projects.params(bases["gpt2"], lm=lm))), free_port()
    with running(["tvec", "ui", "--port", port], tmp_path / "log", f"http://127.0.0.1:{port}/health"):
        page.goto(f"http://127.0.0.1:{port}/#/models")
        page.add_locator_handler(page.get_by_role("dialog"), lambda: page.keyboard.press("Escape"))  # MLflow's tour
        page.get_by_role("link", name="tiny.lm.gpt2").click()
        page.get_by_role("row").filter(has_text="@ 2014").get_by_role("link", name="Version 2").click()
        expect(
            page.get_by_text('registry.resolve(task="lm", period="2014", domain="tiny", base="gpt2")')
        ).to_be_visible()
        expect(page.get_by_text(Registry().show("lm, 2014")["vector"]).first).to_be_visible()
        page.locator(f"a[href*='{Registry().show('lm, 2014')['run']}']").first.click()
        expect(page.get_by_text("perplexity/2012").first).to_be_visible()

    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(project.report.as_uri())
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
    assert [url for url in fetched if url.startswith("http")] == []
