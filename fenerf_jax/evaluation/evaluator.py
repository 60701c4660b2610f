"""Evaluates a model against a dataset, for `fenerf evaluate` and during training."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from fenerf_jax import distributed
from fenerf_jax.class_sets import CLASS_NAMES, compute_class_fractions
from fenerf_jax.config import validation
from fenerf_jax.config.schema import EvaluationConfig, ModelConfig, SourceConfig
from fenerf_jax.data.sources import open_data_source
from fenerf_jax.errors import UserError, check_range
from fenerf_jax.evaluation import consistency, fid
from fenerf_jax.evaluation.features import FeatureExtractor
from fenerf_jax.evaluation.protocol import EvaluationProtocol, resolve_protocol
from fenerf_jax.evaluation.reference_statistics import (
    ReferenceStatistics,
    check_real_count,
    get_source_resolution,
    load_reference_statistics,
)
from fenerf_jax.evaluation.sharded_renderer import ShardedRenderer
from fenerf_jax.model import Model, View
from fenerf_jax.parsing.parser import Parser
from fenerf_jax.visualization import to_uint8

EvaluationReport = dict[str, Any]

_REPORT_VERSION = 1
_CONSISTENCY_FACE_COUNT = 256
_MIN_RESOLUTION = 4
_MAX_RESOLUTION = 512


class _GeneratedStatistics(NamedTuple):
    """The counterpart of `ReferenceStatistics` for generated faces."""

    statistics: fid.FeatureStatistics
    class_fractions: np.ndarray
    views: list[View]  # of the first seeds, for the consistency metrics


class Evaluator:
    """Computes a report for any model, with one feature network and one dataset.

    Args:
        in_training: Whether error messages name the flags of `fenerf train`, rather than those of
            `fenerf evaluate`.
    """

    def __init__(self, config: EvaluationConfig, data: SourceConfig, in_training: bool) -> None:
        # Validate before the feature network is loaded, which may take a download.
        prefix = "evaluation." if in_training else ""
        if config.count == 1:
            raise UserError(f"{prefix}count is 1; expected at least 2 generated faces.")
        if config.resolution:
            check_range(f"{prefix}resolution", config.resolution, _MIN_RESOLUTION, _MAX_RESOLUTION)
        if data.synthetic and not data.path:
            check_real_count(data.synthetic)
        self.config, self.data = config, data
        self.data_flag_prefix = "--config.data." if in_training else "--"
        weights_flag = "--config.evaluation.weights=" if in_training else "--weights "
        self.extractor = FeatureExtractor(config.features, config.weights, weights_flag)

    def load_reference(self, model: ModelConfig) -> tuple[EvaluationProtocol, ReferenceStatistics]:
        """Returns the protocol for `model`, and the real faces' statistics under it."""
        protocol = resolve_protocol(self.config, model)
        data = dataclasses.replace(self.data, size=get_source_resolution(protocol))
        source = open_data_source(data, model.crop, model.camera, self.data_flag_prefix)
        return protocol, load_reference_statistics(source, protocol, self.extractor)

    def __call__(self, model: Model, parser: Parser | None = None) -> EvaluationReport:
        """Returns the report. Every host must call this, and all get the same result."""
        with distributed.propagate_host_errors():
            protocol, reference = self.load_reference(model.config)
        mesh = distributed.make_device_mesh(jax.devices())
        renderer = ShardedRenderer(model, mesh, protocol.size, protocol.samples)
        generated = self._compute_generated_statistics(renderer, protocol)
        class_distance = abs(generated.class_fractions - reference.class_fractions).sum() / 2
        return {
            "frechet": fid.compute_frechet_distance(reference.statistics, generated.statistics),
            "kid": fid.compute_kernel_distance(reference.statistics, generated.statistics),
            "class_share_distance": float(class_distance),
            **self._compute_consistency_metrics(renderer, protocol, generated.views, parser),
            "class_shares": {
                "generated": _index_by_class_name(generated.class_fractions),
                "real": _index_by_class_name(reference.class_fractions),
            },
            "protocol": self._serialize_protocol(protocol, model, reference, generated),
            "version": _REPORT_VERSION,
        }

    def _compute_generated_statistics(
        self, renderer: ShardedRenderer, protocol: EvaluationProtocol
    ) -> _GeneratedStatistics:
        """Returns the statistics of the protocol's faces, streamed so that memory is bounded."""
        seeds = tqdm(range(protocol.count), "Generated", unit="face", leave=False, disable=None)
        faces = (renderer.model.sample(seed, protocol.truncation) for seed in seeds)
        class_fractions = np.zeros(len(CLASS_NAMES))
        first_views: list[View] = []

        def iterate_images() -> Iterator[np.ndarray]:
            for view in renderer.render_views(faces):
                class_fractions[:] += compute_class_fractions(view.labels) / protocol.count
                if len(first_views) < _CONSISTENCY_FACE_COUNT:
                    first_views.append(view)
                yield protocol.apply_compression(to_uint8(view.rgb))

        features = self.extractor(renderer.mesh, protocol.size, iterate_images())
        statistics = fid.compute_feature_statistics(features)
        return _GeneratedStatistics(statistics, class_fractions, first_views)

    def _compute_consistency_metrics(
        self,
        renderer: ShardedRenderer,
        protocol: EvaluationProtocol,
        views: list[View],
        parser: Parser | None,
    ) -> consistency.ConsistencyMetrics:
        """Returns the consistency metrics of `views`, which show seeds 0, 1, ..."""
        faces = renderer.model.sample(range(len(views)), protocol.truncation)
        metrics = consistency.compute_view_consistency(renderer, faces, views)
        metrics |= consistency.compute_color_changes(renderer, faces, views)
        if parser:
            metrics |= consistency.compute_parser_agreement(parser, views)
        if not self.data.path:  # Only synthetic heads have ground-truth depth.
            metrics |= consistency.compute_depth_metrics(renderer, faces)
        return metrics

    def _serialize_protocol(
        self,
        protocol: EvaluationProtocol,
        model: Model,
        reference: ReferenceStatistics,
        generated: _GeneratedStatistics,
    ) -> dict[str, Any]:
        """Returns the report's "protocol": everything that its metrics depend on."""
        return dataclasses.asdict(protocol) | {
            "is_fid": protocol.features == "fid",
            "network": self.extractor.title,
            "network_size": self.extractor.get_input_resolution(protocol.size),
            "weights": self.extractor.digest,
            "real_count": reference.statistics.size,
            "kid_counts": [len(generated.statistics.rows), len(reference.statistics.rows)],
            "claim_count": len(generated.views),
            "data": self.data.path or f"{self.data.synthetic} synthetic heads",
            "model": model.fingerprint,
            "step": model.config.step,
        }


def evaluate(
    model: Model,
    data: os.PathLike[str] | str | int,
    *,
    parser: Parser | None = None,
    label_order: str = "auto",
    framing: str = "auto",
    **settings: Any,
) -> EvaluationReport:
    """Returns the metrics of `model` against `data`, and their protocol. See docs/quality.md.

    Args:
        data: A directory of photos with masks, or a number of synthetic heads.
        parser: Adds the agreement of the rendered labels with this parser's.
        label_order: The order of the masks' class ids, or "auto" to detect it.
        framing: Whether the photos are "aligned" or "cropped", or "auto" to detect it.
        **settings: `protocol`, `features`, `weights`, `count`, `resolution` and `truncation`.
    """
    source = {"path": "", "synthetic": data} if isinstance(data, int) else {"path": os.fspath(data)}
    source |= {"label_order": label_order, "framing": framing}
    source_config = validation.parse_dataclass(SourceConfig, source)
    config = validation.parse_dataclass(EvaluationConfig, settings)
    return Evaluator(config, source_config, in_training=False)(model, parser)


def format_report(report: EvaluationReport) -> str:
    """Returns one line of text for each metric, and one for the protocol."""
    protocol = report["protocol"]
    titles = {
        "frechet": "FID" if protocol["is_fid"] else "Fréchet distance (not FID)",
        "kid": "KID" if protocol["is_fid"] else "kernel distance (not KID)",
    }
    lines = [
        f"{titles.get(name, name.replace('_', ' ')):<28}{value:.4g}"
        for name, value in report.items()
        if isinstance(value, float)
    ]
    lines.append(
        "Protocol: {name}; {network} at {network_size} px, weights {weights}; {count:,} generated "
        "against {real_count:,} real; {size} px, {samples} samples, crop {crop}, background "
        "{background}, truncation {truncation}".format(**protocol)
        + (", through JPEG." if protocol["jpeg"] else ".")
    )
    return "\n".join(lines)


def _index_by_class_name(values: np.ndarray) -> dict[str, float]:
    return dict(zip(CLASS_NAMES, values.tolist(), strict=True))
