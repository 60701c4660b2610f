"""Tests the studio's page in Chromium. The tests share one browser and one server."""

import base64
import re
import shutil

import av
import jax
import numpy as np
import pytest
import trimesh
from playwright.sync_api import expect, sync_playwright

from fenerf_jax.class_sets import CLASS_IDS, PALETTE
from fenerf_jax.editing import face_edit, inversion
from fenerf_jax.face import Face
from fenerf_jax.io.masks import read_mask
from fenerf_jax.model import Model
from fenerf_jax.studio.warm_up import warm_up
from tests.sphere_model import make_sphere_model
from tests.studio_support import (
    PHOTO_SIZE,
    RESOLUTION,
    JobGate,
    StudioPage,
    ThreadedServer,
    read_rgb,
    write_portrait,
)

pytestmark = pytest.mark.slow

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
TIMEOUT_MS = 120_000
HAIR = CLASS_IDS["hair"]


@pytest.fixture(scope="module")
def context():
    if not CHROMIUM:
        pytest.skip("Chromium is not on the PATH; install it to test the studio's page")
    with sync_playwright() as playwright:
        expect.set_options(timeout=TIMEOUT_MS)
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        context = browser.new_context(viewport={"width": 1000, "height": 600})
        context.set_default_timeout(TIMEOUT_MS)
        context.new_page()
        yield context


@pytest.fixture(scope="module")
def server(sphere_model):
    threaded_server = ThreadedServer(sphere_model)
    with pytest.MonkeyPatch.context() as patch:  # The editing tests cover the full-length fits.
        for name, value in {
            "editing.inversion.optimize_latents": lambda model, face, *_: iter([face]),
            "editing.field_edit.fit_colors": lambda model, face, *_: face,
            "editing.face_edit.get_default_steps": lambda face: 2 if face.detail else 20,
            "exporters.mesh.mesh": lambda *_, **__: trimesh.creation.box(),
            "exporters.mesh.write_mesh": lambda path, mesh: mesh.export(path),
            "studio.replay._FIELD_DRAFT_STEPS": 1,
            "studio.replay._DETAIL_DRAFT_RESOLUTION": 96,
            "studio.service._VIDEO_FRAMES": 4,
        }.items():
            patch.setattr(f"fenerf_jax.{name}", value)
        warm_up(threaded_server.service)
        yield threaded_server
    threaded_server.stop()


@pytest.fixture
def studio(context, server, tmp_path):
    """The page with empty storage. A script error or an external request fails the test."""
    page, errors, origin = context.pages[0], [], f"http://127.0.0.1:{server.port}"
    page.on("pageerror", errors.append)
    page.on("request", lambda request: origin in request.url or errors.append(request.url))
    page.goto(origin)
    (studio := StudioPage(page, tmp_path)).wait_until_idle()
    yield studio
    page.goto(f"{origin}/icon.svg")
    page.evaluate("sessionStorage.clear()")
    storage = {"origin": origin, "storageTypes": "indexeddb"}
    context.new_cdp_session(page).send("Storage.clearDataForOrigin", storage)
    assert not errors


@pytest.fixture
def face_file(sphere_model, tmp_path):
    sphere_model.sample(5, 0.7).with_pose(0, 0).save(path := tmp_path / "five.safetensors")
    return path


@pytest.fixture
def inversion_gate(sphere_model, monkeypatch):
    """Replaces the inversion with one that waits for the test, and then finds three faces."""
    result = sphere_model.sample(8), {"face_count": 3}, None
    monkeypatch.setattr(inversion, "invert", gate := JobGate(lambda *_, **__: result))
    return gate


def render_labels(model, seed):
    return model.render(model.sample(seed, 0.7), 0, 0, RESOLUTION).labels


def paint_hairline(studio, labels):
    """Paints hair below the hairline in `labels`, and returns the index of the painted pixels."""
    row = np.flatnonzero(labels[:, 16] == HAIR).max() + 1
    y = (row + 0.5) / RESOLUTION
    studio.drag_pointer("#mask", (0.42, y), (0.58, y))
    return np.s_[row, 14:18]


def test_photo_from_opening_to_download(studio, tmp_path):
    page, (photo_path, mask_path) = studio.page, write_portrait(tmp_path)
    original = read_rgb(photo_path)
    (tmp_path / "broken.jpg").write_bytes(b"not a photo")
    page.set_input_files("#files", tmp_path / "broken.jpg")
    expect(page.locator("#alert")).to_contain_text("broken.jpg cannot be read")
    studio.drop_files(mask_path, photo_path)
    expect(page.locator("#origin")).to_have_text("4800.png and <i>Shannon mask.png")
    expect(page.locator("#alert")).to_be_hidden()
    expect(page.locator("#seed")).to_have_value("")
    expect(page.locator("[data-layer=portrait]")).to_have_attribute("aria-pressed", "true")
    page.click("[data-layer=photo]")
    np.testing.assert_array_equal(studio.read_view(), original)

    page.fill("[data-color=hair]", "#ff2000")
    dyed = studio.read_view()
    is_hair = read_mask(mask_path).ids == HAIR
    assert np.median(dyed[is_hair, 0] - original[is_hair, 0].astype(int)) > 20
    # A dragged slider shows a draft, from a downscaled face.
    studio.move_pointer("[data-change=nose_width]", 0.5, 0.5)
    page.mouse.down()
    studio.move_pointer("[data-change=nose_width]", 4, 0.5)
    expect(page.locator("#badge")).to_have_text("Preview")
    draft = studio.read_canvas()[..., :3]
    page.mouse.up()
    edited = studio.read_view()
    assert (
        abs(draft - edited.astype(int)).mean()
        < 8
        < abs(draft - original.astype(int))[is_hair].mean()
    )
    assert studio.list_edits() == ["hair #ff2000", "nose width +1.00"]
    assert (edited != dyed).any()
    downloaded = read_rgb(studio.download_file("photo"))
    assert downloaded.shape[1::-1] == PHOTO_SIZE
    np.testing.assert_array_equal(downloaded, edited)
    np.testing.assert_array_equal(downloaded[:, :8], original[:, :8])

    page.fill("[data-color=hat]", "#0000ff")
    expect(page.locator("#edits")).to_contain_text("The model could not apply: hat.")
    page.click("#undo")
    page.get_by_label("Remove nose width").click()
    np.testing.assert_array_equal(studio.read_view(), dyed)
    studio.drag_pointer("#view", (0.5, 0.5), (0.6, 0.5))
    expect(page.locator("[data-layer=image]")).to_have_attribute("aria-pressed", "true")
    turned = studio.read_view()
    np.testing.assert_array_equal(read_rgb(studio.download_file("image")), turned)

    # The saved face and its photo restore the edited photo.
    studio.drop_files(studio.download_file("face"), photo_path)
    expect(page.locator("#origin")).to_contain_text("face.safetensors and")
    page.click("[data-layer=photo]")
    np.testing.assert_array_equal(studio.read_view(), dyed)


def test_paint_applies_without_compiling(studio, sphere_model, caplog):
    page, labels = studio.page, render_labels(sphere_model, 0)
    expect(page.locator("#model")).to_have_text("<b>sphere</b>")
    jax.config.update("jax_log_compiles", True)
    try:
        page.click("[data-layer=labels]")
        np.testing.assert_array_equal(studio.read_view(), PALETTE[labels])
        painted = paint_hairline(studio, labels)
        expect(page.locator("#badge")).to_have_text("Preview")
        page.reload()
        assert (read_mask(studio.download_file("mask")).ids[painted] == HAIR).all()
        page.keyboard.press("Enter")
        assert (studio.read_view()[painted] == PALETTE[HAIR]).all()
    finally:
        jax.config.update("jax_log_compiles", False)
    assert "Compiling" not in caplog.text
    assert studio.list_edits() == ["paint: hair"]
    expect(page.locator("#badge")).to_be_empty()
    expect(page.locator("[data-blend=truncation]")).to_have_value("0.7")
    page.click("#undo")
    page.click("#undo")
    np.testing.assert_array_equal(studio.read_view(), PALETTE[labels])


def test_downloads_match_the_view(studio, sphere_model):
    page = studio.page
    page.keyboard.press("4")
    before = studio.read_view()
    paint_hairline(studio, render_labels(sphere_model, 0))
    # The paint is previewed but not applied.
    np.testing.assert_array_equal(read_rgb(studio.download_file("image")), studio.read_view())
    assert studio.list_edits() == ["paint: hair"]
    page.keyboard.press("c")
    np.testing.assert_array_equal(studio.read_view(), before)
    np.testing.assert_array_equal(read_rgb(studio.download_file("image")), before)
    assert Face.load(studio.download_file("face")) == sphere_model.sample(0, 0.7).with_pose(0, 0)
    with av.open(studio.download_file("video")) as video:
        assert video.streams.video[0].frames == 4
    assert len(trimesh.load_mesh(studio.download_file("mesh")).faces) == 12


def test_restart_during_edit_resumes(studio, server, sphere_model, face_file, monkeypatch):
    monkeypatch.setattr(face_edit, "edit", gate := JobGate(face_edit.edit))
    page = studio.page
    studio.drop_files(face_file)
    expect(page.locator("#origin")).to_have_text(face_file.name)
    page.keyboard.press("2")
    painted = paint_hairline(studio, render_labels(sphere_model, 5))
    page.keyboard.press("Enter")
    page.wait_for_selector("#progress[value]")
    server.stop()
    try:
        expect(page.locator("#status")).to_contain_text("No response")
        assert gate.was_cancelled.wait(20)
        gate.is_open.set()
    finally:
        server.start(sphere_model)
    assert (studio.read_view()[painted] == PALETTE[HAIR]).all()
    expect(page.locator("#status")).not_to_have_class("error")
    expect(page.locator("#alert")).to_be_hidden()


def test_restart_with_another_model_keeps_work_apart(studio, server, sphere_model, face_file):
    page, other_model = studio.page, Model(make_sphere_model(seed=1))
    studio.drop_files(face_file)
    expect(page.locator("#origin")).to_have_text(face_file.name)
    expected = studio.read_view()
    server.stop()
    server.start(other_model, "other")
    try:
        expect(page.locator("#alert")).to_contain_text("another model or resolution (other)")
        assert Face.load(studio.download_file("face")).model == other_model.fingerprint
        studio.drop_files(face_file)
        expect(page.locator("#alert")).to_contain_text("belongs to a different model")
    finally:
        server.stop()
        server.start(sphere_model)
    expect(page.locator("#origin")).to_have_text(face_file.name)
    np.testing.assert_array_equal(studio.read_view(), expected)


def test_files_survive_job_reload_and_restart(
    studio, server, sphere_model, inversion_gate, face_file, tmp_path
):
    page, (photo_path, _) = studio.page, write_portrait(tmp_path)
    studio.drop_files(photo_path)
    page.wait_for_selector("#progress[value]")
    page.keyboard.press("Escape")
    expect(page.locator("#status")).to_have_text("Cancelled.")
    studio.drop_files(photo_path)
    page.wait_for_selector("#progress[value]")
    studio.drop_files(face_file)
    expect(page.locator("#status")).to_contain_text("1 more waiting")
    page.reload()
    page.wait_for_selector("#progress[value]")
    server.stop()
    server.start(sphere_model)
    inversion_gate.is_open.set()
    expect(page.locator("#origin")).to_have_text(face_file.name)
    page.click("#undo")
    expect(page.locator("#origin")).to_contain_text("mask.png has 3 faces; the largest is used")


def test_paint_before_mask_has_loaded_is_kept(studio, sphere_model):
    page, held_routes, labels = studio.page, [], render_labels(sphere_model, 1)
    studio.download_file("face")
    studio.move_pointer("#mask", 0.5, 0.5)
    expect(page.locator("#hovered-class")).to_have_text("nose")
    page.route("**/api/render", lambda route: held_routes.append(route))
    page.keyboard.press("n")
    # Nothing describes the previous face while the next one loads.
    expect(page.locator("#hovered-class")).to_be_empty()
    expect(page.locator("#status")).not_to_contain_text("Downloaded")
    expect(page.locator("#seed")).to_have_value("1")
    painted = paint_hairline(studio, labels)
    page.keyboard.press("f")
    studio.drag_pointer("#mask", (0.5, 0.6), (0.5, 0.6))
    for route in held_routes:
        route.continue_()
    page.unroute("**/api/render")
    studio.wait_until_idle()
    ids = read_mask(studio.download_file("mask")).ids
    assert (ids[painted] == HAIR).all()
    assert labels[19, 16] != HAIR
    assert ids[19, 16] == HAIR


def test_seed_field_and_shortcuts(studio):
    page = studio.page
    page.fill("#seed", "3")
    page.keyboard.press("Enter")
    expect(page.locator("#seed")).not_to_be_focused()
    page.keyboard.press("2")
    expect(page.locator("[data-layer=labels]")).to_have_attribute("aria-pressed", "true")
    page.fill("#seed", "")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text("expected an integer")
    expect(page.locator("#seed")).to_have_value("3")
    page.keyboard.press("Control+Alt+]")  # AltGr
    expect(page.locator("#size")).to_have_value("6")


def test_each_gesture_is_one_undo_step(studio):
    page = studio.page
    page.click("#mixing summary")
    page.focus("[data-blend=shape]")
    for _ in range(4):
        page.keyboard.press("ArrowRight")
    expect(page.locator("[data-blend=shape]")).to_have_value("0.04")
    assert studio.count_steps() == 2
    studio.drag_pointer("[data-blend=texture]", (0.5, 0.5), (1.2, 0.5))
    assert studio.count_steps() == 3
    studio.drag_pointer("#mask", (0.5, 0.5), (0.55, 0.5))
    assert studio.count_steps() == 4

    # Erasing nothing keeps the redo step, and erasing everything releases the mask's pose.
    page.click("#undo")
    page.keyboard.press("e")
    studio.drag_pointer("#mask", (0.5, 0.5), (0.55, 0.5))
    expect(page.locator("#redo")).to_be_enabled()
    page.click("#redo")
    studio.drag_pointer("#mask", (0.5, 0.5), (0.55, 0.5))
    expect(page.locator("#apply")).to_be_disabled()
    page.keyboard.press("ArrowLeft")
    np.testing.assert_array_equal(studio.read_view(), studio.read_canvas("#mask")[..., :3])


def test_long_history_keeps_opened_face(studio, face_file):
    studio.drop_files(face_file)
    expect(studio.page.locator("#origin")).to_have_text(face_file.name)
    studio.page.evaluate("for (let i = 0; i < 120; i++) document.querySelector('#next').click()")
    assert studio.count_steps() == 100
    assert studio.read_state("state.steps[0].source.name") == face_file.name


def test_brush_follows_zoom_and_pan(studio):
    page = studio.page
    page.fill("#size", "1")
    studio.move_pointer("#mask-viewport", 0.5, 0.5)
    page.mouse.wheel(0, -600)
    expect(page.locator("#mask-stage")).to_have_attribute("style", re.compile(r"scale\(4\)"))
    page.locator("#mask-viewport").focus()
    page.keyboard.down(" ")
    studio.drag_pointer("#mask-viewport", (0.75, 0.5), (0.25, 0.5))
    page.keyboard.up(" ")
    studio.drag_pointer("#mask-viewport", (0.56, 0.56), (0.56, 0.56))
    assert np.argwhere(studio.read_canvas("#mask-paint")[..., 3]).tolist() == [[16, 20]]


def test_tabs_keep_separate_state(studio, tmp_path):
    studio.page.click("#next")
    expected = studio.read_view()
    other = StudioPage(studio.page.context.new_page(), tmp_path)
    other.page.goto(studio.page.url)
    np.testing.assert_array_equal(other.read_view(), expected)
    other.page.click("#next")
    assert (other.read_view() != expected).any()
    other.page.close()
    studio.page.reload()
    np.testing.assert_array_equal(studio.read_view(), expected)


def test_version_1_state_is_restored(studio, sphere_model, face_file):
    script = """async ([name, content]) => {
        const ids = new Uint8Array(32 * 32).fill(255).fill(14, 16 * 32, 17 * 32);
        const before = {face: "", seed: 0, truncation: 0.7, partner: 1, shape: 0, texture: 0};
        const blend = {...before, face: "ab", truncation: 1}, paint = {ids, yaw: 0, pitch: 0};
        const steps = [{blend, origin: "Seed 0, edited", before, paint}];
        const work = {steps, at: 0, faces: {ab: content}, yaw: 0, pitch: 0, layer: "labels",
                      tool: "fill", label: 14, size: 7};
        const wait = (request) => new Promise((x) => (request.onsuccess = () => x(request.result)));
        const store = (await wait(indexedDB.open(name, 1))).transaction("copies", "readwrite");
        await wait(store.objectStore("copies").put({key: "1-2", time: 1, work}));
        sessionStorage.clear();
        sessionStorage.copy = "1-2";
    }"""
    page, name = studio.page, f"fenerf-{sphere_model.fingerprint}-{RESOLUTION}"
    page.evaluate(script, [name, base64.b64encode(face_file.read_bytes()).decode()])
    page.reload()
    expect(page.locator("#origin")).to_have_text("Seed 0, edited")
    expect(page.locator("#size")).to_have_value("7")
    expected = render_labels(sphere_model, 5)
    expected[16] = 14
    np.testing.assert_array_equal(read_mask(studio.download_file("mask")).ids, expected)
    page.keyboard.press("c")
    np.testing.assert_array_equal(studio.read_view(), PALETTE[render_labels(sphere_model, 0)])


def test_controls_fit_the_window(studio):
    page, session = studio.page, studio.page.context.new_cdp_session(studio.page)
    script = """elements => elements.filter((element) => {
        const {left, top, width, height} = element.getBoundingClientRect();
        const visible = document.elementFromPoint(left + width / 2, top + height - 2);
        return !element.contains(visible) || element.scrollWidth > element.clientWidth;
    }).map((element) => element.outerHTML)"""
    controls = page.locator("header button, .panel button, #palette button, #palette input, #open")
    for width, height, has_touch in [
        (1024, 690, True),
        (820, 1180, True),
        (1280, 590, False),
        (1024, 690, False),
        (1000, 600, False),
    ]:
        session.send("Emulation.setTouchEmulationEnabled", {"enabled": has_touch})
        page.set_viewport_size({"width": width, "height": height})
        assert controls.evaluate_all(script) == [], (width, height)
        assert page.locator("#mask").bounding_box()["height"] > 280
        assert page.locator("#view-panel .tabs").bounding_box()["height"] < 40  # one row
        slider_height = page.locator("[data-change=smile]").bounding_box()["height"]
        assert slider_height >= (36 if has_touch else 24)
