"""Detects which class numbering a mask uses, and converts it to CelebAMask-HQ's.

BiSeNet's ids have the same range as CelebAMask-HQ's, so only geometry distinguishes them.
"""

import numpy as np

from fenerf_jax.class_sets import CLASS_IDS, CLASS_NAMES
from fenerf_jax.data.landmarks import count_class_pixels, downsample_mask, find_landmarks
from fenerf_jax.errors import InvalidFileError, UserError
from fenerf_jax.io.masks import Mask

CANONICAL_ORDER = "celebamask"
LABEL_ORDERS = {  # Lookup tables from each order's ids to the canonical ids.
    CANONICAL_ORDER: np.arange(len(CLASS_NAMES), dtype=np.uint8),
    "bisenet": np.array(
        [0, 1, 6, 7, 4, 5, 3, 8, 9, 15, 2, 10, 11, 12, 17, 16, 18, 13, 14], np.uint8
    ),
    "sofgan": np.array(
        [0, 1, 6, 7, 4, 5, 2, 2, 10, 11, 12, 8, 9, 15, 3, 17, 16, 18, 13, 14], np.uint8
    ),
}

_SMALL_CLASS_IDS = [
    CLASS_IDS[name] for name in ("l_eye", "r_eye", "l_brow", "r_brow", "u_lip", "l_lip", "ear_r")
]


def detect_label_order(mask: Mask) -> str | None:
    """Returns the only order in which `mask` is a face, or None if that is ambiguous.

    Falls back to the canonical order if the mask's colors or tag imply it, or if it is the only
    order with plausible class areas.
    """
    ids, max_id = downsample_mask(mask.ids), mask.ids.max()
    converted = {
        order: table.take(ids) for order, table in LABEL_ORDERS.items() if max_id < len(table)
    }
    plausible_orders = [order for order in converted if _has_plausible_areas(converted[order])]
    face_orders = [order for order in plausible_orders if find_landmarks(converted[order])]
    if len(face_orders) == 1:
        return face_orders[0]
    if mask.has_canonical_order or mask.is_cropped or plausible_orders == [CANONICAL_ORDER]:
        return CANONICAL_ORDER
    return None


def to_canonical_order(mask: Mask, order: str = "auto") -> np.ndarray:
    """Returns the canonical ids of a mask whose label order is `order`, or is detected."""
    known_orders = ", ".join(LABEL_ORDERS)
    if order not in ("auto", *LABEL_ORDERS):
        raise UserError(f"label_order is {order!r}; expected one of auto, {known_orders}.")
    source_order = detect_label_order(mask) if order == "auto" else order
    if source_order is None:
        raise UserError(
            f"{mask.name} is not clearly a face in any known label order. Specify it with "
            f"--label-order (label_order in Python): {known_orders}."
        )
    table = LABEL_ORDERS[source_order]
    if (max_id := mask.ids.max()) >= len(table):
        raise InvalidFileError(
            "not class ids",
            f"{mask.name} contains the value {max_id}; expected class ids from 0 to "
            f"{len(table) - 1} in the {source_order} label order.",
        )
    return mask.ids if source_order == CANONICAL_ORDER else table.take(mask.ids)


def _has_plausible_areas(ids: np.ndarray) -> bool:
    """Returns False if a small class is large, as when a wrong order maps hair to an eye."""
    areas = count_class_pixels(ids)
    return bool(areas[_SMALL_CLASS_IDS].max() < 0.5 * areas[CLASS_IDS["skin"]])
