"""Runs each page's commands and Python examples in order, on tiny models and data.

Training and serving are stubbed after argument parsing; other tests cover them.
"""

import importlib.util
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from benchmarks.reference import seeded_weights
from fenerf_jax.class_sets import CLASS_IDS, PALETTE
from fenerf_jax.editing import optimization
from fenerf_jax.evaluation import protocol
from fenerf_jax.io.images import encode_mask_png
from fenerf_jax.io.model_file import read_model, read_parser, write_model
from tests import face_masks, support, torch_checkpoints

PAGES = [
    path.relative_to(support.REPOSITORY_ROOT).as_posix()
    for pattern in ("*.md", "data/*.md", "models/*.md", "docs/*.md")
    for path in sorted(support.REPOSITORY_ROOT.glob(pattern))
]
_EXAMPLE = re.compile(
    r"^```python\n(?P<python>.*?)^```"
    r"|^ {4,}(?:fenerf|python run_train\.py) (?P<arguments>(?:\\\n|[^\n])*)",
    re.MULTILINE | re.DOTALL,
)
_PLACEHOLDER_VALUES = {
    "FACES": "my_faces",
    "SEED": "0",
    "PRESET": "demo",
    "RUN": "runs/demo",
    "2048": "4",
}


def read_page(page):
    return (support.REPOSITORY_ROOT / page).read_text()


def repaint_mask(source, destination):
    """Does the step that the docs leave to an image editor."""
    ids = np.array(Image.open(source))
    top = ids[: len(ids) // 4]
    top[top > 0] = CLASS_IDS["hair"]
    Path(destination).write_bytes(encode_mask_png(ids))


@pytest.fixture
def docs_workspace(tmp_path, monkeypatch, sphere_model_file, parser_file):
    """Changes to a directory with the runs, data and files that the examples assume."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(support.REPOSITORY_ROOT / "configs")
    for run in ("demo", "laptop", "laptop_encoder", "faces_encoder", "parser", "faces_parser"):
        (directory := tmp_path / "runs" / run).mkdir(parents=True)
        shutil.copy(
            parser_file if "parser" in run else sphere_model_file, directory / "model.safetensors"
        )
    stored = read_model(sphere_model_file)._replace(parser=read_parser(parser_file))
    write_model(tmp_path / "models/faces.safetensors", stored)
    face_masks.write_dataset(tmp_path / "my_faces", [face_masks.make_face_mask()] * 4)
    for directory in ("photos", "data/ffhq/thumbnails128x128/00000"):
        shutil.copytree(tmp_path / "my_faces/images", tmp_path / directory)
    Image.fromarray(PALETTE[face_masks.make_face_mask()]).save(tmp_path / "photo.jpg", "PNG")
    (tmp_path / "released").mkdir()
    torch_checkpoints.save_generator(
        tmp_path / "released", seeded_weights.make_generator_weights(0, grid_size=0)
    )


@pytest.fixture
def _stub_slow_operations(monkeypatch, tmp_path, vgg_file, resnet_file):
    def download_inception(*_):
        safetensors.numpy.save_file(
            support.make_inception_weights(1008), tmp_path / "fid.safetensors"
        )
        return tmp_path / "fid.safetensors"

    run = optimization.run_optimization
    for name, stub in {
        "editing.optimization.run_optimization": lambda step, start, steps: run(
            step, start, min(steps, 2)
        ),
        "evaluation.protocol._NAMED_PROTOCOLS": {
            x: {"count": 4, "real_count": 4} for x in protocol._NAMED_PROTOCOLS
        },
        "io.downloads.download_from_hub": lambda name, _: tmp_path.joinpath(
            vgg_file if "vgg" in name else resnet_file
        ),
        "io.downloads.download_from_url": download_inception,
        "exporters.video._FRAMES_PER_FACE": 2,
        "visualization._MIN_TILE_SIZE": 32,
        "studio.server.create_listener": lambda *_: tmp_path.joinpath("socket").open("w"),
        "studio.server.run_server": lambda *_, **__: None,
        "training.trainer.train": lambda *_: None,
    }.items():
        monkeypatch.setattr(f"fenerf_jax.{name}", stub)


@pytest.mark.slow
@pytest.mark.usefixtures("docs_workspace", "_stub_slow_operations")
@pytest.mark.parametrize("page", [page for page in PAGES if _EXAMPLE.search(read_page(page))])
def test_documented_examples_run(page):
    for example in _EXAMPLE.finditer(read_page(page)):
        if example["python"]:
            exec(example["python"], {})
            continue
        line = re.sub(r"\w+", lambda x: _PLACEHOLDER_VALUES.get(x[0], x[0]), example["arguments"])
        arguments = shlex.split(line.replace("\\\n", " "), comments=True)
        if "edited.png" in arguments:
            repaint_mask("me/mask.png", "edited.png")
        command = ["train"] if "run_train" in example[0] else []
        assert support.run_cli(*command, *arguments) == 0, example[0]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_benchmarks_exist(page):
    page_path = support.REPOSITORY_ROOT / page
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page_path.parent / file if file else page_path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
    for module in re.findall(r"python -m (benchmarks\.\w+)", read_page(page)):
        assert importlib.util.find_spec(module)
