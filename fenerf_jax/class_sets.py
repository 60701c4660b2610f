"""The 19 classes of CelebAMask-HQ, and the rule that tells the head from the background.

The prefix `l_` is the subject's left, which is on the image's right.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

CLASS_COLORS = {
    "background": (0, 0, 0),
    "skin": (204, 0, 0),
    "nose": (76, 153, 0),
    "eye_g": (204, 204, 0),
    "l_eye": (51, 51, 255),
    "r_eye": (204, 0, 204),
    "l_brow": (0, 255, 255),
    "r_brow": (255, 204, 204),
    "l_ear": (102, 51, 0),
    "r_ear": (255, 0, 0),
    "mouth": (102, 204, 0),
    "u_lip": (255, 255, 0),
    "l_lip": (0, 0, 153),
    "hair": (0, 0, 204),
    "hat": (255, 51, 153),
    "ear_r": (0, 204, 204),
    "neck_l": (0, 51, 0),
    "neck": (255, 153, 51),
    "cloth": (0, 204, 0),
}
CLASS_NAMES = tuple(CLASS_COLORS)
CLASS_IDS = {name: index for index, name in enumerate(CLASS_NAMES)}
PALETTE = np.array(list(CLASS_COLORS.values()), np.uint8)

# Each class's id after a horizontal flip. l_lip (lower lip), ear_r (earring) and neck_l (necklace)
# are not halves of left-right pairs.
MIRRORED_IDS = np.arange(len(CLASS_NAMES), dtype=np.uint8)
for _part in ("eye", "brow", "ear"):
    _pair = [CLASS_IDS[f"l_{_part}"], CLASS_IDS[f"r_{_part}"]]
    MIRRORED_IDS[_pair] = _pair[::-1]

# With 18 label channels, a foreground pixel must meet both thresholds.
MIN_FOREGROUND_OPACITY = 0.8  # excludes thin fog
MIN_FOREGROUND_LOGIT_SUM = 0.5  # excludes a black backdrop, which is opaque but has no label


def compute_class_fractions(ids: UInt8[np.ndarray, "*image"]) -> Float[np.ndarray, " 19"]:
    """Returns the fraction of the pixels that each class covers."""
    return np.bincount(ids.ravel(), minlength=len(CLASS_NAMES)) / ids.size


def remove_background[Image: (np.ndarray, Array)](rgb: Image, ids: Image) -> Image:
    """Returns `rgb` [..., 3] with black wherever `ids` [...] is the background class."""
    return rgb * (ids > 0)[..., None]


def has_background_channel(logits: Float[Array, "*image K"]) -> bool:
    """Returns whether `logits` has all 19 channels, rather than the 18 of the foreground."""
    return logits.shape[-1] == len(CLASS_NAMES)


def get_foreground_logits(logits: Float[Array, "*image K"]) -> Float[Array, "*image 18"]:
    """Returns the channels of classes 1 to 18."""
    return logits[..., 1 - len(CLASS_NAMES) :]


def compute_foreground_margin(
    logits: Float[Array, "*image K"], opacity: Float[Array, "*image"], opacity_scale: float = 1.0
) -> Float[Array, "*image"]:
    """Returns a continuous value that is negative exactly on the background.

    Args:
        opacity_scale: With 18 channels, a positive factor on the opacity's distance from its
            threshold. It does not change the sign of the result.
    """
    foreground_logits = get_foreground_logits(logits)
    if has_background_channel(logits):
        return foreground_logits.max(-1) - (logits[..., 0] + 1 - opacity)
    opacity_margin = opacity_scale * (opacity - MIN_FOREGROUND_OPACITY)
    logit_margin = foreground_logits.clip(0).sum(-1) - MIN_FOREGROUND_LOGIT_SUM
    return jnp.minimum(opacity_margin, logit_margin)


def classify_pixels(
    logits: Float[Array, "*image K"], opacity: Float[Array, "*image"]
) -> UInt8[Array, "*image"]:
    """Returns the class id of each rendered pixel."""
    is_background = compute_foreground_margin(logits, opacity) < 0
    foreground_ids = 1 + get_foreground_logits(logits).argmax(-1)
    return jnp.where(is_background, 0, foreground_ids).astype(jnp.uint8)
