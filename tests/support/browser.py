"""Headless Chromium, with the network cut off."""

import contextlib
import shutil


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not on the PATH. On Debian, run: apt-get install chromium"
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        with contextlib.closing(
            playwright.chromium.launch(executable_path=program, args=flags)
        ) as browser:
            yield browser


@contextlib.contextmanager
def opened(browser, path, **options):
    """The page must raise no error, open no dialog and ask for nothing but itself."""
    with browser.new_context(offline=True, **options) as context:
        page, faults, url = context.new_page(), [], path.as_uri()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", faults.append)
        page.on("request", lambda request: request.url == url or faults.append(request))
        page.goto(url)
        yield page
        assert not faults
