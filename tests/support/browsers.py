"""Drives Chromium and Firefox through one interface, with real mouse and keyboard events.

Chromium is driven by Playwright. Playwright needs its own build of Firefox, so the system's
Firefox is driven by WebDriver BiDi instead. Neither browser can resolve a host name.
"""

import itertools
import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.processes import wait_until

TIMEOUT_S = 120
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.trr.mode": 5,
}


class Page:
    """The browser-independent operations. `errors` lists the page's console output and errors."""

    def open(self, url, width=1280, height=800):
        """Load the report at `url`, and wait until its charts are drawn."""
        self.errors.clear()
        self.navigate("about:blank")
        self.set_viewport(width, height)
        self.navigate(url)
        self.wait_for_charts()

    def wait_for(self, expression):
        """Wait until the JavaScript `expression` is truthy, or the page logs an error."""
        wait_until(lambda: self.errors or self.evaluate(f"Boolean({expression})"), TIMEOUT_S)
        assert self.errors == []

    def wait_for_charts(self):
        self.wait_for("document.body.dataset.ready")

    def map_elements(self, selector, expression):
        """Return the JavaScript `expression` for each `element` that matches `selector`."""
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{elements}.map((element) => ({expression}))")

    def get_texts(self, selector):
        return self.map_elements(selector, "element.textContent")

    def get_text(self, selector):
        return "\n".join(self.get_texts(selector))

    def get_traces(self, selector):
        """Return the traces of the first chart inside `selector`."""
        return self.map_elements(f"{selector} .chart", "element.data")[0]

    def get_box(self, selector):
        """Scroll the first element that matches `selector` into view, and return its rectangle."""
        element = f"document.querySelector({json.dumps(selector)})"
        return self.evaluate(
            f"({element}.scrollIntoView({{block: 'center'}}), {element}.getBoundingClientRect())"
        )

    def click(self, selector):
        box = self.get_box(selector)
        self.drag_mouse([(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)])
        self.wait_for_charts()

    def set_control(self, name, value):
        """Set the control `name` of the report's form, as the reader's input would."""
        self.map_elements(
            f"#controls [name={name}]",
            f"element.value = {json.dumps(value)},"
            "element.dispatchEvent(new Event('input', {bubbles: true}))",
        )
        self.wait_for_charts()


class ChromiumPage(Page):
    def __init__(self, playwright_page):
        self.playwright_page = playwright_page
        self.errors = []
        playwright_page.on("console", lambda message: self.errors.append(message.text))
        playwright_page.on("pageerror", self.errors.append)

    def navigate(self, url):
        self.playwright_page.goto(url, timeout=TIMEOUT_S * 1000)

    def set_viewport(self, width, height):
        self.playwright_page.set_viewport_size({"width": width, "height": height})

    def evaluate(self, expression):
        return json.loads(self.playwright_page.evaluate(f"JSON.stringify(({expression}) ?? null)"))

    def drag_mouse(self, points):
        """Press the mouse button at the first of `points`, and release it at the last."""
        mouse = self.playwright_page.mouse
        mouse.move(*points[0])
        mouse.down()
        for point in points[1:]:
            mouse.move(*point)
        mouse.up()

    def type_text(self, text):
        self.playwright_page.keyboard.type(text)


class FirefoxPage(Page):
    def __init__(self, connection):
        self._connection = connection
        self._command_ids = itertools.count()
        self.errors = []
        self.send_command("session.new", capabilities={})
        self.send_command("session.subscribe", events=["log.entryAdded"])
        self.context = self.send_command("browsingContext.create", type="tab")["context"]

    def send_command(self, method, **parameters):
        command = {"id": next(self._command_ids), "method": method, "params": parameters}
        self._connection.send(json.dumps(command))
        while True:
            message = json.loads(self._connection.recv(TIMEOUT_S))
            if message["type"] == "event":
                self.errors.append(message["params"]["text"])
            else:
                assert message["type"] == "success", message
                return message["result"]

    def navigate(self, url):
        self.send_command(
            "browsingContext.navigate", context=self.context, url=url, wait="complete"
        )

    def set_viewport(self, width, height):
        viewport = {"width": width, "height": height}
        self.send_command("browsingContext.setViewport", context=self.context, viewport=viewport)

    def evaluate(self, expression):
        response = self.send_command(
            "script.evaluate",
            expression=f"JSON.stringify(({expression}) ?? null)",
            target={"context": self.context},
            awaitPromise=False,
        )
        assert response["type"] == "success", response
        return json.loads(response["result"]["value"])

    def drag_mouse(self, points):
        first, *others = [{"type": "pointerMove", "x": int(x), "y": int(y)} for x, y in points]
        press = {"type": "pointerDown", "button": 0}
        release = {"type": "pointerUp", "button": 0}
        self._perform_actions("pointer", [first, press, *others, release])

    def type_text(self, text):
        actions = [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")]
        self._perform_actions("key", actions)

    def _perform_actions(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self.send_command("input.performActions", context=self.context, actions=[source])


@contextmanager
def launch_chromium():
    """Yield a `ChromiumPage`, or skip the test if Chromium or Playwright is not installed."""
    playwright = pytest.importorskip("playwright.sync_api")
    executable = _find_executable("chromium", "google-chrome")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=executable,
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        yield ChromiumPage(browser.new_page(has_touch=True))


@contextmanager
def launch_firefox(profile_directory):
    """Yield a `FirefoxPage`, or skip the test if Firefox or websockets is not installed."""
    client = pytest.importorskip("websockets.sync.client")
    executable = _find_executable("firefox-esr", "firefox")
    with (profile_directory / "user.js").open("a") as file:
        for name, value in _FIREFOX_PREFERENCES.items():
            file.write(f'user_pref("{name}", {json.dumps(value)});\n')
    command = [executable, "--headless", "--no-remote", "--remote-debugging-port=0"]
    command += ["--profile", profile_directory]
    with (profile_directory / "output.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        address_file = profile_directory / "WebDriverBiDiServer.json"
        wait_until(lambda: address_file.exists() and address_file.stat().st_size, TIMEOUT_S)
        url = f"ws://127.0.0.1:{json.loads(address_file.read_text())['ws_port']}/session"
        with client.connect(url, proxy=None, max_size=None, open_timeout=TIMEOUT_S) as connection:
            yield FirefoxPage(connection)
    finally:
        process.terminate()
        process.wait()


def _find_executable(*names):
    for name in names:
        if shutil.which(name):
            return shutil.which(name)
    pytest.skip(f"{names[0]} is not on PATH")
