"""Evaluation protocols: the settings that a metric depends on, besides the model."""

import dataclasses
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fenerf_jax.config.schema import EvaluationConfig, ModelConfig


@dataclass(frozen=True)
class EvaluationProtocol:
    """The settings of one evaluation. The field names are keys of the report."""

    name: str
    features: str  # the name of the feature network
    count: int  # the number of generated faces, from seeds 0, 1, ...
    real_count: int  # the maximum number of real faces; 0 for all
    size: int  # the resolution at which images are compared
    jpeg: bool  # whether real and generated images pass through JPEG, as in the released code
    truncation: float
    samples: int
    crop: float
    background: str

    def apply_compression(self, image: np.ndarray) -> np.ndarray:
        """Returns the uint8 `image` after a JPEG round trip, if the protocol has one."""
        if not self.jpeg:
            return image
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=75)
        return np.asarray(Image.open(file))


_NAMED_PROTOCOLS: dict[str, dict[str, Any]] = {
    "quick": {"count": 2048, "real_count": 8000},
    "released": {"count": 2048, "real_count": 8000, "size": 128, "jpeg": True},
    "full": {"count": 50_000, "real_count": 0},
}


def resolve_protocol(config: EvaluationConfig, model: ModelConfig) -> EvaluationProtocol:
    """Returns the protocol that `config` names, renamed "custom" if a setting is overridden."""
    defaults: dict[str, Any] = {"size": model.resolution, "jpeg": False, "truncation": 1.0}
    named = EvaluationProtocol(
        name=config.protocol,
        features=config.features,
        samples=model.samples,
        crop=model.crop,
        background=model.background,
        **defaults | _NAMED_PROTOCOLS[config.protocol],
    )
    overridden = dataclasses.replace(
        named,
        count=config.count or named.count,
        size=config.resolution or named.size,
        truncation=config.truncation,
    )
    return named if overridden == named else dataclasses.replace(overridden, name="custom")
