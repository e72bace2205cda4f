"""What a newcomer sees, in a real browser: on a folder, and on a shared server with S3."""

import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from benchmarks.servers import free_port, running
from registry import Registry
from tests import projects, tiny

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("servers")]
expect.set_options(timeout=30_000)
MODEL = "tiny.side.bert"


@pytest.fixture(params=["folder", "server"])
def site(request, encoder, new_registry, tmp_path, monkeypatch):
    """The address of a UI, on a project that has run."""
    side = {"kind": "classification", "periods": ["2012", "2014"], "test_periods": ["2015"], "backtest": True}
    fields = projects.params(encoder, side=side) | {"training": tiny.FAST | {"start": "previous"}}
    with ExitStack() as stack:
        if request.param == "server":
            address = request.getfixturevalue("server")[0]
            request.getfixturevalue("url")
            monkeypatch.setenv("TVEC_STORE", "s3://team/shared-store")
            monkeypatch.setenv("TVEC_REGISTRY", address)
        else:
            new_registry(tmp_path / "mlruns")
            address = f"http://127.0.0.1:{(port := free_port())}"
            stack.enter_context(running(["tvec", "ui", "--port", port], tmp_path / "log", f"{address}/health"))
        projects.run_stages(projects.write(tmp_path, fields))
        yield address


def test_a_newcomer_finds_a_version_its_run_and_the_report(site, page):
    registry = Registry()
    registry.retire("side, 2012")
    tour = page.get_by_role("dialog").last
    page.add_locator_handler(tour, lambda: tour.get_by_role("button", name="Close").first.click())
    page.goto(f"{site}/#/models")
    search = page.get_by_test_id("model-search-input")
    link = page.get_by_role("link", name=MODEL)
    for query in ("tags.domain = 'tiny'", "tags.task = 'side'", "tags.period LIKE '%2014%'"):
        for typed, count in (("tags.task = 'nothing'", 0), (query, 1)):
            search.fill(typed)
            search.press("Enter")
            expect(link).to_have_count(count)

    expect(page.get_by_role("row").filter(has=link)).to_contain_text(re.compile(r"domain\W+tiny"))
    link.click()
    expect(
        page.get_by_role("row").filter(has_text="backtest of the future").filter(has_text="Use the closest vector")
    ).to_be_visible()
    row = page.get_by_role("row").filter(has=page.get_by_role("link", name="Version 1"))
    expect(row).to_contain_text(re.compile(r"period: 2012.*score: \d+\.\d macro_f1.*vector_details", re.DOTALL))
    expect(row.get_by_role("status", name="status")).to_have_text("status: retired")
    assert row.bounding_box()["height"] < 32 * row.get_by_role("status").count(), "a tag takes over one line"
    row.get_by_role("link", name="Version 1").click()
    exec(page.locator("code").filter(has_text="registry").first.inner_text(), pasted := {})
    first = registry.history("side, 2012")[0]
    assert pasted["found"].plan.terms[0].vector == first.vector

    page.locator(f"a[href*='{first.run}']").first.click()
    expect(page.get_by_text("macro_f1/2012").first).to_be_visible()
    with page.expect_popup() as opened:
        page.get_by_role("link", name=f"version 1 of {MODEL}").click()
    expect(opened.value).to_have_url(f"{site}/#/models/{MODEL}/versions/1")
    opened.value.close()

    client = registry._location.catalog.client
    runs = client.get_experiment_by_name("tiny.side").experiment_id
    found = client.search_runs([runs], "tags.domain = 'tiny' AND tags.task = 'side' AND tags.period = '2012'")
    assert [file.path for run in found for file in client.list_artifacts(run.info.run_id)] == ["finetune.json"]
    page.goto(f"{site}/#/experiments/{runs}")
    page.reload()
    expect(page.get_by_role("link", name="models", exact=True)).to_have_attribute("href", "#/models")
    page.goto(f"{site}/{page.get_by_role('link', name='runs', exact=True).get_attribute('href')}")
    expect(page.get_by_role("link", name="backtest future")).to_be_visible()

    page.goto(f"{site}/#/models/{MODEL}")
    page.goto(f"{site}/{page.get_by_role('link', name='The report').get_attribute('href')}")
    frame = page.frame_locator("iframe.mlflow-html-iframe")
    frame.get_by_role("link", name="Terms").click()
    expect(frame.get_by_role("heading", name="Terms")).to_be_in_viewport()


@pytest.mark.parametrize("width", [390, 1400])
def test_the_report_fits_the_screen_and_fetches_nothing(width, page, encoder, reg, tmp_path):
    side = {"kind": "classification", "periods": projects.YEARS, "backtest": True, "experiments": ["similarity"]}
    project = projects.write(tmp_path, projects.params(encoder, side=side) | {"training": tiny.FAST})
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(projects.run_stages(project).report.as_uri())
    expect(page.get_by_text("What to do.")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    expect(page.get_by_text("Scroll the table sideways").first).to_be_visible(visible=width == 390)
    assert set(page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")) == {True}
    assert [url for url in fetched if url.startswith("http")] == []
