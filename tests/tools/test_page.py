"""The dashboard, in headless Chromium."""

import re
import shutil

from playwright.sync_api import expect, sync_playwright

from support import numbers
from tuplegrid import Space, Template

MARKUP = "<img src=x onerror=\"document.title='hacked'\">"


def test_the_page_shows_a_run_keeps_text_as_text_and_retries_dead_letters(shell):
    shell.pipeline({"handler": "same"}, {"handler": "obey", "retry": {"attempts": 1}})
    _, url = shell.serve()
    address, token = (
        re.search(r"dashboard: (\S+)", shell.log())[1],
        (shell.folder / ".tuplegrid/test/token").read_text(),
    )
    assert token.strip() not in shell.log()
    chromium = shutil.which("chromium")
    assert chromium, "install chromium"
    with Space.connect("test", url) as space, sync_playwright() as playwright:
        space.write({}, kind=MARKUP)
        assert space.submit("test", [*numbers(40), {"mend": True}, {"fail": 1, "message": MARKUP}]).wait(60)
        page, requests, errors = playwright.chromium.launch(executable_path=chromium).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        expect.set_options(timeout=30_000)
        page.goto(address)
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Open").click()

        expect(page.locator("[data-stage=s1] .done")).to_have_text("40 done")
        expect(page.locator(".edge")).to_have_count(1)
        with space.transaction() as tx:
            tx.read(Template.of(MARKUP))
            expect(page.get_by_role("row", name="Open transactions 1")).to_be_visible()
        expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
        page.locator("summary", has_text=MARKUP).click()
        expect(page.locator("pre", has_text="handlers.py").filter(visible=True)).to_contain_text(
            f"ValueError: {MARKUP}"
        )

        shell.open_gate()
        page.locator("summary", has_text="not mended").click()
        page.locator("details", has_text="not mended").get_by_role("button").click()
        expect(page.locator("[data-stage=s1] .done")).to_have_text("41 done")
        expect(page.locator("details")).to_have_count(1)
        assert (page.title(), page.locator("img").count(), errors) == ("tuplegrid", 0, [])
        assert all(request.startswith(address) for request in requests)
