"""A restartable studio server in a thread, a synthetic portrait, and a driver for the page."""

import base64
import io
import threading

import numpy as np
from PIL import Image

from fenerf_jax.io.images import encode_mask_png
from fenerf_jax.studio import server
from fenerf_jax.studio.service import StudioService
from tests.face_masks import make_face_mask

RESOLUTION = 32
PHOTO_SIZE = (240, 200)


class ThreadedServer:
    """Serves on the loopback address. A restart keeps the port, and loses all caches."""

    def __init__(self, model, token=None):
        self.port, self.token = 0, token
        self.start(model)

    def start(self, model, name="<b>sphere</b>"):
        self.service = StudioService(model, name, RESOLUTION, perceptual=False)
        listener = server.create_listener("127.0.0.1", self.port)
        self.port = listener.getsockname()[1]
        self._server = server.StudioServer(self.service, self.token)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]])
        self._thread.start()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()
        self.service.files.close()


class JobGate:
    """Wraps a function with a `progress` callback, so that a test can hold its calls."""

    def __init__(self, function):
        self._function = function
        self.is_open, self.has_started, self.was_cancelled = (threading.Event() for _ in range(3))

    def __call__(self, *arguments, progress=None, **settings):
        if progress:
            self.has_started.set()
            try:
                while not self.is_open.wait(0.05):
                    progress(None)
            except Exception:
                self.was_cancelled.set()
                raise
        return self._function(*arguments, progress=progress, **settings)


def write_portrait(directory):
    """Returns the paths of a photo and its mask, each with a name that suggests the other role."""
    ids = make_face_mask(PHOTO_SIZE, scale=0.6, center=0.5 + 0.42j)
    rng = np.random.default_rng(0)
    rgb = rng.integers(70, 190, (19, 3))[ids] + rng.integers(-12, 12, (*ids.shape, 3))
    Image.fromarray(rgb.astype(np.uint8)).save(photo_path := directory / "<i>Shannon mask.png")
    (mask_path := directory / "4800.png").write_bytes(encode_mask_png(ids))
    return photo_path, mask_path


def read_rgb(source):
    return np.asarray(Image.open(source).convert("RGB"))


class StudioPage:
    """Operates the page as a user does."""

    def __init__(self, page, directory):
        self.page, self._directory = page, directory

    def wait_until_idle(self):
        self.page.wait_for_selector("body[aria-busy=false]")

    def read_canvas(self, selector="#view"):
        """Returns the canvas's RGBA pixels, without waiting."""
        url = self.page.locator(selector).evaluate("canvas => canvas.toDataURL()")
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))))

    def read_view(self):
        self.wait_until_idle()
        return self.read_canvas()[..., :3]

    def read_state(self, expression):
        return self.page.evaluate(f"import('./state.js').then(({{state}}) => {expression})")

    def count_steps(self):
        return self.read_state("state.steps.length")

    def list_edits(self):
        return self.page.locator("#edits span").all_inner_texts()

    def move_pointer(self, selector, x, y, steps=1):
        """Moves to fractions of the square that is centered in the element."""
        box = self.page.locator(selector).bounding_box()
        size = min(box["width"], box["height"])
        center_x, center_y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        self.page.mouse.move(center_x + (x - 0.5) * size, center_y + (y - 0.5) * size, steps=steps)

    def drag_pointer(self, selector, start, end):
        if selector.startswith("[data-"):  # The sidebar scrolls.
            self.page.locator(selector).scroll_into_view_if_needed()
        self.move_pointer(selector, *start)
        self.page.mouse.down()
        self.move_pointer(selector, *end, steps=2)
        self.page.mouse.up()

    def drop_files(self, *paths):
        script = """files => {
            const dataTransfer = new DataTransfer();
            for (const [name, content] of files) {
                dataTransfer.items.add(new File([Uint8Array.fromBase64(content)], name));
            }
            document.dispatchEvent(new DragEvent("drop", {dataTransfer}));
        }"""
        self.page.evaluate(
            script, [(path.name, base64.b64encode(path.read_bytes()).decode()) for path in paths]
        )

    def download_file(self, kind):
        with self.page.expect_download() as info:
            self.page.click(f"[data-download={kind}]")
        info.value.save_as(path := self._directory / "downloads" / info.value.suggested_filename)
        return path
