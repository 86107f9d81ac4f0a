"""Real Chromium, for the Python halves of browser.rs."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright
from rig import SERVER, TOKEN, WAIT_SECONDS, cairn, same

DESKTOP = {"viewport": {"width": 1440, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
# No name is looked up. Those under .test stand for other sites.
FLAGS = ["--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def chromium():
    expect.set_options(timeout=WAIT_SECONDS * 500)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield browser


@contextmanager
def signed_in(browser, token=TOKEN, **options):
    """A page that is signed in. It must not throw, open an alert, break its policy or ask another site."""
    context, faults = browser.new_context(base_url=SERVER, **{**DESKTOP, **options}), []
    context.set_default_timeout(WAIT_SECONDS * 500)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    context.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    context.on("request", lambda request: request.url.startswith(f"{SERVER}/") or faults.append(request.url))
    page = context.new_page()
    page.goto(cairn("console", token=token).strip())
    expect(page.get_by_role("heading", name="Sessions", exact=True)).to_be_visible()
    yield page
    same(faults, [])
    context.close()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def link(within, name):
    return within.get_by_role("link", name=name)


def open_tab(page, name):
    link(page.locator("nav.tabs"), name).click()


def write(page, text, key="Enter"):
    """Sends text from the prompt box."""
    page.get_by_label("Prompt", exact=True).fill(text)
    page.keyboard.press(key)
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("")


def shows(within, *texts):
    for text in texts:
        expect(within.get_by_text(text).locator("visible=true").first).to_be_visible()


def settle(page):
    """Waits until a view has loaded."""
    expect(page.locator("main")).not_to_be_empty()
    expect(page.get_by_label("Loading", exact=True)).to_have_count(0)
