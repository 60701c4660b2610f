"""Tests the studio's access control, API and process against a server on the loopback address."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from PIL import Image

from fenerf_jax.class_sets import PALETTE
from fenerf_jax.editing import face_edit, inversion
from fenerf_jax.errors import UserError
from fenerf_jax.studio import caches, server
from fenerf_jax.studio.file_roles import assign_roles
from fenerf_jax.studio.requests import EditEntry, Paint, StudioRequest, UploadedFile
from tests.face_masks import make_face_mask
from tests.studio_support import JobGate, ThreadedServer, write_portrait
from tests.support import REPOSITORY_ROOT, read_error_message, run_cli


@pytest.fixture(scope="module")
def studio_server(sphere_model):
    threaded_server = ThreadedServer(sphere_model)
    yield threaded_server
    threaded_server.stop()


@pytest.fixture
def port(studio_server):
    return studio_server.port


@contextlib.contextmanager
def open_response(port, path, body="{}", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    with contextlib.closing(connection):
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("POST", path, body, {k.replace("_", "-"): v for k, v in headers.items()})
        with connection.getresponse() as response:
            yield response


def post_json(port, path, body="{}", **headers):
    with open_response(port, path, body, **headers) as response:
        return response.status, json.loads(response.read().splitlines()[-1])


def upload_file(port, name, content):
    key = os.urandom(16).hex()
    assert post_json(port, f"/api/files/{key}", content)[0] == 200
    return {"key": key, "name": name}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:9", "origin": "http://localhost:9"}, 200),
        ({"host": "[::1]:9"}, 200),
        ({"host": "example.org"}, 403),
        ({"host": "127.0.0.1.example.org"}, 403),
        ({"origin": "http://example.org"}, 403),
        ({"origin": "http://127.0.0.1:9"}, 403),
        ({"origin": "null"}, 403),
        ({"content_length": str(2**30)}, 413),
    ],
)
def test_middleware_validates_request_headers(port, headers, status):
    assert post_json(port, "/api/info", **headers)[0] == status


def test_api_requires_token_when_configured(sphere_model):
    protected = ThreadedServer(sphere_model, "secret")
    try:
        assert post_json(protected.port, "/api/files/a")[0] == 401
        assert post_json(protected.port, "/api/info", authorization="Bearer wrong")[0] == 401
        headers = {"authorization": "Bearer secret", "host": "gpu7:80"}
        assert post_json(protected.port, "/api/info", **headers)[0] == 200
    finally:
        protected.stop()


def test_non_loopback_address_generates_token(studio_server, monkeypatch, capsys):
    class FakeListener:
        def getsockname(self):
            return "0.0.0.0", 8470

    apps = []
    monkeypatch.setattr(server, "warm_up", lambda *_: None)
    monkeypatch.setattr("uvicorn.Server.run", lambda self, _: apps.append(self.config.app))
    server.run_server(studio_server.service, FakeListener(), open_browser=False)
    assert len(apps[0].token) >= 32
    assert f":8470/#{apps[0].token}" in capsys.readouterr().out


def test_cli_reports_port_in_use(port, sphere_model_file, capsys):
    status = run_cli("studio", sphere_model_file, "--port", port)
    assert "--port" in read_error_message(capsys, status)


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("render", "[", "not JSON"),
        ("render", {"yaw": 9}, "yaw"),
        ("render", {"model": "other"}, "another model"),
        ("render", {"layer": "portrait"}, "no photo detail"),
        ("render", {"blend": {"face": "../model.safetensors"}}, "not in the studio's cache"),
        ("open", {}, "Got 0 files"),
        ("edit", {"edits": [{"name": "smile", "strength": 2}]}, "strength"),
        *[
            ("export", {"kind": "mask", "paint": {"resolution": 2, "runs": runs}}, "for 4 pixels")
            for runs in ("1 3", "19 4", "1 4 1", "1 5 1 -1", "x 4")
        ],
    ],
)
def test_invalid_request_returns_error(port, path, body, expected_message):
    assert expected_message in post_json(port, f"/api/{path}", body)[1]["error"]


def test_file_errors_name_the_upload(port, sphere_model):
    for name, content, expected_message in [
        ("a.safetensors", sphere_model.sample(0).encode()[:-8], "a.safetensors is truncated"),
        ("README.md", b"# Not a photo", "README.md cannot be read"),
    ]:
        body = {"files": [upload_file(port, name, content)]}
        assert expected_message in post_json(port, "/api/open", body)[1]["error"]


def test_file_roles_follow_content(tmp_path, sphere_model):
    photo, mask = write_portrait(tmp_path)
    Image.fromarray(PALETTE[make_face_mask((512, 512))]).save(jpeg_mask := tmp_path / "photo.jpg")
    Image.open(photo).convert("L").save(gray_photo := tmp_path / "labels.png")
    (face := tmp_path / "face.png").write_bytes(sphere_model.sample(0).encode())
    assert assign_roles([mask, photo]) == {"photo": photo, "mask": mask}
    assert assign_roles([jpeg_mask, gray_photo]) == {"photo": gray_photo, "mask": jpeg_mask}
    assert assign_roles([face, photo]) == {"face": face, "photo": photo}
    with pytest.raises(UserError, match="both read as a photo"):
        assign_roles([photo, gray_photo])
    with pytest.raises(UserError, match="a saved face does not take"):
        assign_roles([face, mask])


def test_file_store_evicts_least_recently_used(monkeypatch):
    monkeypatch.setattr(caches, "_MAX_STORED_BYTES", 8)
    with contextlib.closing(caches.FileStore()) as store:
        for key in "ab":
            store.add_file(key, key.encode() * 4)
        with store.use_files(UploadedFile("a")):
            store.add_file("c", b"cccc")
        assert sorted(x.read_bytes() for x in store.directory.iterdir()) == [b"aaaa", b"cccc"]
        with pytest.raises(caches.MissingFileError), store.use_files(UploadedFile("b")):
            pass


def test_replay_groups_edits_and_reuses_prefixes(studio_server, monkeypatch):
    calls = []

    def record_edit(model, face, mask=None, changes=(), colors=(), **_):
        calls.append("paint" if mask else [*changes, *colors])
        if "hat" in colors:
            raise UserError("no hat")
        return face, {"failed": [name for name in changes if name == "jaw_width"]}, None

    def fit_edits(*edits):
        calls.clear()
        return studio_server.service.fit_edits(StudioRequest(edits=edits), lambda _: None)

    monkeypatch.setattr(face_edit, "edit", record_edit)
    smile, jaw = (EditEntry("change", name, 0.5) for name in ("smile", "jaw_width"))
    hair, hat = (EditEntry("color", name, color="#a04020") for name in ("hair", "hat"))
    paint = EditEntry("paint", paint=Paint(runs="13 1"))
    outcomes = fit_edits(smile, hair, jaw, paint)["outcomes"]
    assert calls == [["smile", "jaw_width"], ["hair"], "paint"]
    assert [outcome["failed"] for outcome in outcomes[:3]] == [[], [], ["jaw_width"]]
    assert fit_edits(smile, jaw, hat, paint)["outcomes"][2]["error"] == "no hat"
    assert calls == [["hat"], "paint"]


def test_disconnect_cancels_job(port, tmp_path, monkeypatch):
    monkeypatch.setattr(inversion, "invert", gate := JobGate(inversion.invert))
    photo = upload_file(port, "a.png", write_portrait(tmp_path)[0].read_bytes())
    with open_response(port, "/api/open", {"files": [photo]}) as response:
        assert 0 < json.loads(response.readline())["progress"] < 1
    assert gate.was_cancelled.wait(20)


@pytest.mark.slow
def test_interrupt_during_job_exits_cleanly(sphere_model_file, tmp_path):
    flags = ["studio", sphere_model_file, "--port", "0", "--no-browser", "--no-perceptual"]
    with subprocess.Popen(
        [sys.executable, "-m", "fenerf_jax", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as process:
        try:
            port = int(re.search(r":(\d+)/", process.stdout.readline())[1])
            assert post_json(port, "/api/info")[1]["is_compiling"]
            assert list(tmp_path.glob("fenerf-studio-*"))
            with open_response(port, "/api/export", {"kind": "video"}) as response:
                process.send_signal(signal.SIGINT)
                assert b"done" not in response.read()
            assert process.communicate(timeout=30)[1] == ""
        finally:
            process.kill()
    assert process.returncode == 130
    assert not list(tmp_path.glob("fenerf-studio-*"))
