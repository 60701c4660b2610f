"""Edits 30 portraits of the London set, measures the results, and draws them for inspection.

LONDON holds neutral_front/ and smiling_front/ (DeBruine and Jones, 2017, CC BY 4.0). The portraits
are evenly spaced in the order of their skin's brightness.
"""

import argparse
import collections
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import fenerf_jax as fenerf
from benchmarks.timing import measure_median_seconds
from fenerf_jax import runtime
from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.data.alignment import CropTransform, crop_image
from fenerf_jax.data.landmarks import find_landmarks
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.editing.inversion import load_lpips_params
from fenerf_jax.metrics import compute_psnr
from fenerf_jax.nets import lpips
from fenerf_jax.parsing.parser import Parser

_SIZE = 512
_STRENGTHS = (0.5, 1.0)
_TURN = np.radians(15)
_MOUTH = ("mouth", "u_lip", "l_lip")
_REQUIRED_PARTS = ("l_eye", "r_eye", "l_brow", "r_brow", "u_lip", "l_lip")
_SHOWN_EDITS = (
    {"changes": {"smile": 0.8, "mouth_open": 0.5, "brow_height": 0.5, "eyes_open": -0.3}},
    {
        "changes": {"nose_width": -0.7, "jaw_width": -0.7, "hairline": -0.7, "eyes_open": 0.6},
        "colors": {"hair": "#803820"},
    },
)

_extract_features = jax.jit(lpips.extract_features, static_argnums=0)


def select(labels: np.ndarray, *names: str) -> np.ndarray:
    return np.isin(labels, [CLASS_IDS[name] for name in names])


def measure_smile(labels: np.ndarray, _: np.ndarray) -> float:
    """Returns the height of the mouth's outer fifths above its middle."""
    rows, columns = np.nonzero(select(labels, *_MOUTH))
    offsets = abs(columns - columns.mean()) / np.ptp(columns)
    return rows[offsets < 0.1].mean() - rows[offsets > 0.3].mean()


def measure_jaw_width(labels: np.ndarray, original: np.ndarray) -> float:
    row = round(np.nonzero(select(original, *_MOUTH))[0].mean())
    return select(labels[row - 15 : row + 25], "skin", *_MOUTH).sum() / 40


def measure_forehead(labels: np.ndarray, _: np.ndarray) -> float:
    return select(labels[: _SIZE * 2 // 5, _SIZE // 3 : -_SIZE // 3], "skin").sum()


# Each takes the parser's labels of the edited crop, and those of the original.
_MEASURES: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "smile": measure_smile,
    "mouth_open": lambda labels, _: select(labels, "mouth").sum(),
    "eyes_open": lambda labels, _: select(labels, "l_eye", "r_eye").sum(),
    "brow_height": lambda labels, _: -np.nonzero(select(labels, "l_brow", "r_brow"))[0].mean(),
    "nose_width": lambda labels, _: np.percentile(select(labels, "nose").sum(1), 96),
    "jaw_width": measure_jaw_width,
    "hairline": measure_forehead,
}


class Portrait:
    """One person's photo and its inversion. Each `check_` method returns named metrics."""

    def __init__(self, model: fenerf.Model, path: Path, cache: Path) -> None:
        self.model, self.path, self.parser = model, path, Parser(model.parser)
        self.photo = Image.open(path).convert("RGB")
        if not (face_path := cache / f"{path.stem}_{model.fingerprint}.safetensors").exists():
            fenerf.invert(model, path).face.save(face_path)
        self.face = fenerf.Face.load(face_path)
        self.transform = CropTransform(self.face.source.center, self.face.source.axis)
        self.crop = crop_image(self.photo, self.transform, _SIZE)
        self.view = model.render(self.face, resolution=_SIZE)
        self.parsed = self.parse(self.crop)

    def parse(self, crop: np.ndarray) -> np.ndarray:
        return ops.resize_image(self.parser.predict_logits([crop])[0], _SIZE).argmax(-1)

    def edit(self, **request: object) -> tuple[Image.Image, np.ndarray]:
        """Returns the pasted photo and its crop. Neither depends on the field's fit."""
        face = fenerf.edit(self.model, self.face, steps=0, **request).face
        pasted = fenerf.paste_back(self.model, face, self.photo)
        return pasted, crop_image(pasted, self.transform, _SIZE)

    def check_reconstruction(self) -> dict[str, float]:
        is_head = self.view.labels > 0
        field_labels = self.model.render(self.face, resolution=64, detail=False).labels
        return {
            "unedited, dB": compute_psnr(self.view.rgb[is_head], self.crop[is_head] / 255),
            "has all parts": all(select(self.view.labels, x).any() for x in _REQUIRED_PARTS),
            "field has all parts": all(select(field_labels, x).any() for x in _REQUIRED_PARTS),
        }

    def check_changes(self) -> dict[str, float]:
        metrics = {}
        for name, measure in _MEASURES.items():
            values = [measure(self.parsed, self.parsed)]
            for strength in _STRENGTHS:
                pasted, crop = self.edit(changes={name: strength})
                values.append(measure(self.parse(crop), self.parsed))
            metrics[f"{name} grows"] = bool((np.diff(values) > 0).all())
            metrics[f"{name}, identical pixels"] = np.equal(pasted, self.photo).all(-1).mean()
        _, crop = self.edit(colors={"hair": "#a04020"})
        is_skin = select(self.view.labels, "skin", "nose")
        metrics["skin after recoloring the hair, dB"] = compute_psnr(
            crop[is_skin] / 255, self.crop[is_skin] / 255
        )
        return metrics

    def check_real_smile(self) -> tuple[dict[str, float], np.ndarray]:
        """Paints the smiling photo's mouth into the mask. Also returns the three mouths."""
        (path,) = self.path.parents[1].glob(f"smiling_front/{self.path.stem[:3]}_*.jpg")
        photo = Image.open(path).convert("RGB")
        # The crops' own alignments depend on the mouth, so the smiling one is aligned by the eyes.
        neutral, smiling = (find_landmarks(x) for x in (self.face.source.ids, self.parser(photo)))
        scale = (smiling.right_eye - smiling.left_eye) / (neutral.right_eye - neutral.left_eye)
        center = smiling.left_eye + scale * (self.transform.center - neutral.left_eye)
        target = crop_image(photo, CropTransform(center, scale * self.transform.axis), _SIZE)
        is_mouth = select(labels := self.parse(target), *_MOUTH)
        mask = np.where(select(self.view.labels, *_MOUTH), CLASS_IDS["skin"], self.view.labels)
        mask = np.where(is_mouth, labels, mask).astype(np.uint8)
        window = ops.find_window(is_mouth | select(self.view.labels, *_MOUTH), 20)
        mouths = [
            ops.resize_image(x[window], 128) for x in (self.crop, self.edit(mask=mask)[1], target)
        ]
        rgb = ops.to_float(np.array(mouths))
        features = _extract_features(self.model.backend_config, load_lpips_params(""), rgb)
        before, after = lpips.compute_distance(
            [x[:2] for x in features], [x[[2, 2], ...] for x in features]
        )
        metrics = {"smile LPIPS before": before, "smile LPIPS after": after}
        return metrics | {"smile LPIPS falls": after < before}, np.concatenate(mouths)

    def draw_edits(self) -> np.ndarray:
        """Returns each of `_SHOWN_EDITS` pasted back, and turned to one side."""
        tiles = []
        for request, turn in zip(_SHOWN_EDITS, (_TURN, -_TURN), strict=True):
            face = fenerf.edit(self.model, self.face, **request).face
            pasted = fenerf.paste_back(self.model, face, self.photo)
            tiles.append(crop_image(pasted, self.transform.rescale(1.2), _SIZE))
            view = self.model.render(face.turn(turn), resolution=_SIZE, zoom=1 / 1.2)
            tiles.append(ops.to_uint8(view.rgb))
        return np.concatenate(tiles, 1)


def list_portraits(london: Path, count: int) -> list[Path]:
    def measure_brightness(path: Path) -> float:
        with Image.open(path) as image:
            image.draft("L", (168, 168))
            gray = np.asarray(image.convert("L"))
        size = len(gray)
        return np.median(
            gray[int(0.45 * size) : int(0.6 * size), int(0.4 * size) : int(0.6 * size)]
        )

    paths = sorted(sorted(london.glob("neutral_front/[0-9]*.jpg")), key=measure_brightness)
    return [paths[round(index)] for index in np.linspace(0, len(paths) - 1, count)]


def time_commands(model: str, photo: Path) -> None:
    """Prints the time of whole processes, after a first run has filled the compilation cache."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "fenerf_jax", "edit", model, "--photo", photo]
        first, second = f"{directory}/first", f"{directory}/second"
        for title, arguments in {
            "From the photo": ["--change", "smile=0.6", "--out", first],
            "A further edit": ["--face", first, "--change", "nose_width=-0.5", "--out", second],
        }.items():

            def run_command(arguments: list[str] = arguments) -> None:
                subprocess.run(command + arguments, check=True, capture_output=True)

            cold, warm = (measure_median_seconds(run_command, count) for count in (1, 3))
            print(f"{title}: {warm:.1f} s; the first run took {cold:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("london", type=Path, metavar="LONDON")
    parser.add_argument("--model", default="models/faces.safetensors")
    parser.add_argument("--out", type=Path, default=Path("runs/london"), help="faces and pictures")
    parser.add_argument("--count", type=int, default=30)
    parts = ("changes", "smile", "pictures", "time")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    paths = list_portraits(options.london, options.count)
    if "time" in options.parts:
        time_commands(options.model, paths[0])
    if set(options.parts) == {"time"}:
        return
    runtime.configure()
    model, results = fenerf.load(options.model), collections.defaultdict(dict)
    for path in paths:
        portrait = Portrait(model, path, options.out)
        metrics = portrait.check_reconstruction()
        if "changes" in options.parts:
            metrics |= portrait.check_changes()
        if "smile" in options.parts:
            smile_metrics, mouths = portrait.check_real_smile()
            metrics |= smile_metrics
            Image.fromarray(mouths).save(options.out / f"{path.stem}_smile.png")
        if "pictures" in options.parts:
            Image.fromarray(portrait.draw_edits()).save(options.out / f"{path.stem}.png")
        for name, value in metrics.items():
            results[name][path.stem] = value
    for name, by_portrait in results.items():
        values = np.array(list(by_portrait.values()))
        if values.dtype == bool:
            failed = " ".join(stem for stem, passed in by_portrait.items() if not passed)
            print(f"{name}: {values.sum()} of {len(values)} {failed}")
        else:
            print(
                f"{name}: median {np.median(values):.3f}, {values.min():.3f} to {values.max():.3f}"
            )


if __name__ == "__main__":
    main()
