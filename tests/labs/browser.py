"""Debian's Chromium, driven by Playwright. It can reach only the test's own network namespace."""

import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.labs.support import require_programs, wait_for

PATIENCE_MS, STEP_MS = 60_000, 500
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE 10.76.0.*",
]


@contextlib.contextmanager
def chromium():
    """Call it inside `own_namespace` or a `network`."""
    require_programs("chromium")
    here, outside = (Path(f"/proc/{each}/ns/net").readlink() for each in ("thread-self", os.getppid()))
    assert here != outside, "the browser must start in a network namespace that the test made"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        with contextlib.closing(browser):
            yield browser


class Tab:
    """A page in a profile of its own, and all that it has asked for and complained of."""

    def __init__(self, browser, url, *, clock=False, **options):
        self._context = browser.new_context(**options)
        self._context.set_default_timeout(PATIENCE_MS)
        self.page = self._context.new_page()
        if clock:
            self.page.clock.install()
        self.loads, self.urls, self.complaints = 0, set(), []
        self._context.on("request", self._count)
        self.page.on("pageerror", lambda error: self.complaints.append(error.message))
        self.page.on("console", self._note)
        self.response = self.page.goto(url)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.close()
        assert self.complaints == []

    def hurry_until(self, condition, what):
        """Skips the page's pauses. It needs `clock`."""

        def holds():
            self.page.clock.run_for(STEP_MS)
            return condition()

        wait_for(holds, what)

    def _count(self, request):
        self.loads += request.is_navigation_request()
        self.urls.add(request.url)

    def _note(self, message):
        """Breaches of the page's policy are told here. So are failed requests, which tests cause."""
        if not message.text.startswith("Failed to load resource"):
            self.complaints.append(message.text)
