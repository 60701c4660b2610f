"""Times the studio on a photo in headless Chromium on the same machine, or takes its screenshot."""

import argparse
import contextlib
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from playwright.sync_api import Browser, Page, sync_playwright

_RECORD_FRAME_TIMES = """
window.frameTimes = [];
const draw = CanvasRenderingContext2D.prototype.drawImage;
CanvasRenderingContext2D.prototype.drawImage = function (...values) {
  if (this.canvas.id === "view") frameTimes.push(performance.now() / 1000);
  draw.apply(this, values);
};
"""
_TURN_SECONDS = 4
_POINTER_INTERVAL_SECONDS = 1 / 60
_TIMEOUT_MS = 600_000


@contextlib.contextmanager
def open_studio(browser: Browser, model: str) -> Iterator[tuple[Page, float, float]]:
    """Starts a server. Yields its page, and the seconds until it answers and until a face shows."""
    page = browser.new_page(viewport={"width": 1366, "height": 700})
    page.set_default_timeout(_TIMEOUT_MS)
    page.add_init_script(_RECORD_FRAME_TIMES)
    command = [sys.executable, "-m", "fenerf_jax", "studio", model, "--port", "0", "--no-browser"]
    start_time = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page.goto(next(x[0] for line in server.stdout if (x := re.search(r"http://\S+", line))))
            page.wait_for_selector("main:not([inert])")
            answer_seconds = time.monotonic() - start_time
            wait_until_idle(page)
            yield page, answer_seconds, time.monotonic() - start_time
        finally:
            page.close()
            server.terminate()


def wait_until_idle(page: Page) -> float:
    """Waits until the page has no work, clears its frame times, and returns its clock's seconds."""
    page.wait_for_function("() => document.body.ariaBusy === 'false'", polling=20)
    return page.evaluate("frameTimes.length = 0, performance.now() / 1000")


def move_pointer(page: Page, selector: str, x: float, y: float, steps: int = 1) -> None:
    """Moves the pointer to (x, y), as fractions of the element's size."""
    box = page.locator(selector).bounding_box()
    page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=steps)


def open_photo(page: Page, photo: str) -> float:
    """Opens `photo` once the server has compiled everything, and returns the seconds it took."""
    page.wait_for_selector("#compiling", state="hidden")
    start_time = wait_until_idle(page)
    page.set_input_files("#files", photo)
    page.wait_for_selector("[data-layer=portrait]:enabled, #alert:visible")
    if page.is_visible("#alert"):
        raise SystemExit(page.inner_text("#alert-text"))
    return wait_until_idle(page) - start_time


def measure_turning(page: Page) -> None:
    """Prints the frame rate while the head is dragged."""
    box = page.locator("#view").bounding_box()
    move_pointer(page, "#view", 0.5, 0.5)
    wait_until_idle(page)
    page.mouse.down()
    start_time = time.monotonic()
    while (seconds := time.monotonic() - start_time) < _TURN_SECONDS:
        x = box["x"] + box["width"] * (0.5 + 0.2 * math.sin(2 * seconds))
        page.mouse.move(x, box["y"] + box["height"] / 2)
        time.sleep(_POINTER_INTERVAL_SECONDS)
    frame_count, size = page.evaluate("[frameTimes.length, document.querySelector('#view').width]")
    print(f"Turning: {frame_count / _TURN_SECONDS:.0f} frames per second, at {size} px")
    page.mouse.up()
    page.click("[data-layer=portrait]")


@contextlib.contextmanager
def measure_edit(page: Page, title: str) -> Iterator[None]:
    """Prints the time from the start of the block to the first frame and to the final picture."""
    start_time = wait_until_idle(page)
    yield
    page.wait_for_function("() => frameTimes.length", polling=20)
    latency, duration = (
        page.evaluate("frameTimes[0]") - start_time,
        wait_until_idle(page) - start_time,
    )
    print(f"{title}: first change after {latency:.2f} s, done after {duration:.1f} s")


def measure_edits(page: Page) -> None:
    """Times sliders, a color and a stroke over the forehead, each on top of the last."""
    for name in ("smile", "nose_width"):
        move_pointer(page, f"[data-change={name}]", 0.8, 0.5)
        with measure_edit(page, f"Slider {name}"):
            page.mouse.down()
            page.mouse.up()
    with measure_edit(page, "Hair color"):
        page.fill("[data-color=hair]", "#7a2f1c")
    move_pointer(page, "[data-change=jaw_width]", 0.3, 0.5)
    with measure_edit(page, "Slider jaw_width, under the color"):
        page.mouse.down()
        page.mouse.up()
    move_pointer(page, "#mask", 0.35, 0.2)
    with measure_edit(page, "Paint"):
        page.mouse.down()
        move_pointer(page, "#mask", 0.65, 0.2)
        page.mouse.up()
        page.keyboard.press("Enter")


def take_screenshot(page: Page, path: str) -> None:
    """Saves the page with a smile and dyed hair."""
    page.fill("[data-change=smile]", "0.6")
    page.fill("[data-color=hair]", "#7a2f1c")
    page.locator("#view-viewport").focus()
    wait_until_idle(page)
    page.screenshot(path=path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="models/faces.safetensors", help="default: %(default)s")
    parser.add_argument("--photo", required=True, help="a portrait")
    parser.add_argument("--screenshot", metavar="FILE", help="save this image instead of timing")
    args = parser.parse_args()
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as bytecode_directory:
        # As in a default installation, the second start finds the first one's Python bytecode.
        if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
            os.environ["PYTHONPYCACHEPREFIX"] = bytecode_directory
        # Without a GPU, Chromium's emulation of one would take the server's cores.
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        with open_studio(browser, args.model) as (page, *_):  # Fills the compilation cache.
            open_photo(page, args.photo)
            if args.screenshot:
                take_screenshot(page, args.screenshot)
                return
        with open_studio(browser, args.model) as (page, answer_seconds, face_seconds):
            print(
                f"Second start: page after {answer_seconds:.1f} s, face after {face_seconds:.1f} s"
            )
            print(f"Opening the photo: {open_photo(page, args.photo):.1f} s")
            measure_turning(page)
            measure_edits(page)


if __name__ == "__main__":
    main()
