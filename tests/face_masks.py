"""Procedural masks with the proportions of an aligned face, and datasets made from them."""

import cmath

import numpy as np
from PIL import Image

from fenerf_jax.class_sets import CLASS_IDS, PALETTE
from fenerf_jax.data.label_orders import LABEL_ORDERS
from fenerf_jax.io.images import encode_mask_png

EYE_POSITIONS = np.array([0.38 + 0.479j, 0.62 + 0.479j])

_ELLIPSES = {  # (center, x radius, y radius), in drawing order
    "hair": (0.5 + 0.4j, 0.36, 0.36),
    "cloth": (0.5 + 1.02j, 0.4, 0.1),
    "neck": (0.5 + 0.86j, 0.15, 0.12),
    "r_ear": (0.23 + 0.56j, 0.03, 0.07),
    "l_ear": (0.77 + 0.56j, 0.03, 0.07),
    "skin": (0.5 + 0.56j, 0.26, 0.33),
    "nose": (0.5 + 0.578j, 0.06, 0.1),
    "r_eye": (EYE_POSITIONS[0], 0.045, 0.02),
    "l_eye": (EYE_POSITIONS[1], 0.045, 0.02),
    "r_brow": (0.374 + 0.415j, 0.07, 0.018),
    "l_brow": (0.626 + 0.415j, 0.07, 0.018),
    "u_lip": (0.5 + 0.73j, 0.09, 0.018),
    "l_lip": (0.5 + 0.77j, 0.09, 0.022),
    "eye_g": (0.5 + 0.495j, 0.31, 0.055),
}


def transform_point(point, scale=1.0, roll=0.0, center=0.5 + 0.5j):
    """Returns the image position of a point of the aligned face, in units of the width."""
    return center + (point - (0.5 + 0.5j)) * cmath.rect(scale, roll)


def make_face_mask(
    size=(128, 128), omitted_classes=("eye_g",), scale=1.0, roll=0.0, center=0.5 + 0.5j
):
    """Returns a face of (width, height) `size`, omitting the classes in `omitted_classes`."""
    rows, columns = (np.indices(size[::-1]) + 0.5) / size[0]
    points = (columns + 1j * rows - center) / cmath.rect(scale, roll) + (0.5 + 0.5j)
    mask = np.zeros(points.shape, np.uint8)
    for name, (part_center, x_radius, y_radius) in _ELLIPSES.items():
        offsets = points - part_center
        inside = np.hypot(offsets.real / x_radius, offsets.imag / y_radius) < 1
        mask[inside & (name not in omitted_classes)] = CLASS_IDS[name]
    return mask


def write_dataset(directory, masks, photo_subdirectory="images", mask_subdirectory="masks"):
    """Writes the masks, and each in the class colors as its photo. Returns `directory`."""
    for name in (photo_subdirectory, mask_subdirectory):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index, mask in enumerate(masks):
        Image.fromarray(PALETTE[mask % 19]).save(directory / photo_subdirectory / f"{index}.png")
        (directory / mask_subdirectory / f"{index}.png").write_bytes(encode_mask_png(mask))
    return directory


def predict_logits_by_color(config, backend_config, params, photos):
    """A stub for the parser's network, which is exact on photos in the class colors."""
    distances = [abs(photos.astype(int) - color).sum(-1) for color in PALETTE]
    ids = np.where(np.min(distances, 0) < 30, np.argmin(distances, 0), 0)
    return np.eye(len(PALETTE), dtype=np.float32)[ids]


def convert_label_order(mask, order):
    """Returns a canonical mask in the label order `order`."""
    return np.uint8([list(LABEL_ORDERS[order]).index(label) for label in range(19)])[mask]


def make_textured_photo(mask):
    """Returns `mask` in the class colors on gray, with grain that the stub parser tolerates."""
    grain = np.random.default_rng(0).integers(0, 9, (*mask.shape, 1))
    colors = np.where(mask[..., None], PALETTE[mask], 150)
    return (colors.clip(0, 247) + grain).astype(np.uint8)
