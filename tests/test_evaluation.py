"""Feature networks, distances, protocols and consistency metrics."""

import dataclasses
import http.server
import itertools
import json
import threading

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import fenerf_jax
from benchmarks.parity import compute_relative_error
from fenerf_jax import distributed
from fenerf_jax.class_sets import CLASS_IDS, PALETTE
from fenerf_jax.config.schema import EvaluationConfig, ModelConfig
from fenerf_jax.data.synthetic import SyntheticHeads
from fenerf_jax.evaluation import consistency, fid, reference_statistics
from fenerf_jax.evaluation.features import FeatureExtractor
from fenerf_jax.evaluation.protocol import resolve_protocol
from fenerf_jax.evaluation.sharded_renderer import ShardedRenderer
from fenerf_jax.io import downloads, torch_pickle
from fenerf_jax.model import Model, View
from fenerf_jax.nets import initializers
from fenerf_jax.nets.generator import get_generator_specs
from fenerf_jax.parsing.parser import load_parser
from tests import support
from tests.sphere_model import make_sphere_model
from tests.support import read_error_message, run_cli

STORED_DIRECTORY = support.REPOSITORY_ROOT / "tests" / "stored"


@pytest.mark.parametrize(("name", "class_count"), [("fid", 1008), ("inception", 1000)])
def test_inception_matches_pytorch(name, class_count, tmp_path):
    """The stored features are pytorch-fid's and torchvision's, for the same weights and images."""
    weights_file = str(tmp_path / "weights.safetensors")
    safetensors.numpy.save_file(support.make_inception_weights(class_count), weights_file)
    images = np.random.RandomState(1).randint(256, size=(2, 40, 40, 3)).astype(np.uint8)
    mesh = distributed.make_device_mesh(jax.devices()[:1])
    (features,) = FeatureExtractor(name, weights_file, "")(mesh, 40, images)
    expected = np.load(STORED_DIRECTORY / "inception_features.npz")[name]
    assert compute_relative_error(features, expected) < 1e-5
    other_name = "inception" if name == "fid" else "fid"
    with pytest.raises(fenerf_jax.UserError, match="was asked for"):
        FeatureExtractor(other_name, weights_file, "")


def test_read_torch_file_supports_legacy_format(tmp_path):
    legacy_file = STORED_DIRECTORY / "old_format.pth"
    contents = torch_pickle.read_torch_file(legacy_file, ())
    np.testing.assert_equal(dict(contents), {"a": np.arange(6).reshape(2, 3).T, "n": 7})
    (tmp_path / "truncated.pth").write_bytes(legacy_file.read_bytes()[:-4])
    with pytest.raises(fenerf_jax.UserError, match="is truncated"):
        torch_pickle.read_torch_file(tmp_path / "truncated.pth", ())


def test_download_is_cached_only_when_complete():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-length", "9" if "truncated" in self.path else "4")
            self.end_headers()
            self.wfile.write(b"abcd")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        cached_file = downloads.download_from_url(f"{address}/complete.pth", "")
        with pytest.raises(fenerf_jax.UserError, match="and name it"):
            downloads.download_from_url(f"{address}/truncated.pth", "name it")
        server.shutdown()
    assert downloads.download_from_url(f"{address}/complete.pth", "").read_bytes() == b"abcd"
    assert list(cached_file.parent.iterdir()) == [cached_file]


def test_frechet_distance_matches_pytorch_fid():
    rng = np.random.RandomState(2)
    x, y = rng.standard_normal((700, 12)) @ rng.standard_normal((12, 12)), rng.randn(600, 12) ** 2
    a, b = (fid.compute_feature_statistics(np.array_split(np.float32(z), 37)) for z in (x, y))
    assert fid.compute_frechet_distance(a, b) == pytest.approx(76.4544478, rel=1e-6)


@given(st.integers(0, 2**32 - 1), st.integers(2, 9), st.integers(2, 9))
def test_distances_are_correct_with_few_samples(seed, x_count, y_count):
    x, y = np.split(np.random.default_rng(seed).random((x_count + y_count, 16)), [x_count])

    def compute_kernel_mean(pairs):
        return np.mean([(p @ q / 16 + 1) ** 3 for p, q in pairs])

    within_sets = sum(compute_kernel_mean(itertools.permutations(z, 2)) for z in (x, y))
    between_sets = compute_kernel_mean(itertools.product(x, y))
    a, b = fid.compute_feature_statistics([x]), fid.compute_feature_statistics([y])
    assert fid.compute_kernel_distance(a, b) == pytest.approx(within_sets - 2 * between_sets)
    assert fid.compute_frechet_distance(a, a) == pytest.approx(0, abs=1e-6)
    reverse_distance = fid.compute_frechet_distance(b, a)
    assert fid.compute_frechet_distance(a, b) == pytest.approx(reverse_distance, abs=1e-5)


def test_feature_statistics_limit_stored_rows():
    statistics = fid.compute_feature_statistics(np.full((999, 2), i, np.float32) for i in range(21))
    assert statistics.size == 20_979
    assert len(statistics.rows) == fid.MAX_KID_SAMPLES
    assert statistics.mean[0] == 10


def test_overridden_protocol_is_named_custom():
    config = EvaluationConfig(protocol="released")
    protocol = resolve_protocol(config, ModelConfig(resolution=32))
    assert (protocol.name, protocol.count, protocol.size) == ("released", 2048, 128)
    noise = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    assert (protocol.apply_compression(noise) != noise).any()
    assert resolve_protocol(dataclasses.replace(config, count=9), ModelConfig()).name == "custom"


@pytest.mark.parametrize(
    ("head_count", "settings", "expected_message"),
    [
        (4, {"count": 1}, "count is 1"),
        (4, {"resolution": 1}, "resolution is 1"),
        (1, {}, "real faces is 1"),
    ],
)
def test_evaluate_validates_options_before_loading_weights(
    sphere_model, head_count, settings, expected_message
):
    with pytest.raises(fenerf_jax.UserError, match=expected_message):
        fenerf_jax.evaluate(sphere_model, head_count, weights="missing.pth", **settings)


@pytest.mark.parametrize(
    ("hair_rows", "accuracy", "miou"), [(64, 1, 1), (32, 3 / 4, (1 / 2 + 2 / 3) / 2)]
)
def test_parser_agreement_counts_mislabeled_pixels(parser_file, hair_rows, accuracy, miou):
    """The stub parser reads class colors, and the image shows hair in 64 of its 128 rows."""
    rows = np.indices((128, 128))[0]
    image_labels, labels = (
        np.where(rows < count, CLASS_IDS["hair"], CLASS_IDS["skin"]) for count in (64, hair_rows)
    )
    view = View(PALETTE[image_labels] / 255, labels, None, None)
    metrics = consistency.compute_parser_agreement(load_parser(parser_file), [view])
    assert metrics == pytest.approx({"parser_accuracy": accuracy, "parser_miou": miou})


@pytest.mark.slow
def test_evaluate_ranks_source_model_above_untrained_model(
    sphere_model, sphere_model_file, resnet_file, parser_file, tmp_path, capsys, monkeypatch
):
    dataset, untrained_file = tmp_path / "faces", tmp_path / "untrained.safetensors"
    assert run_cli("sample", sphere_model_file, "--count", 48, "--seed", 99, "--out", dataset) == 0
    params = initializers.initialize_params(get_generator_specs(sphere_model.config.generator), [1])
    Model(make_sphere_model()._replace(params=params)).save(untrained_file)
    common_flags = ("--data", dataset, "--count", 40, "--label-order", "celebamask")
    common_flags += ("--weights", resnet_file)
    flags = (*common_flags, "--features", "resnet18")
    capsys.readouterr()
    assert run_cli("evaluate", sphere_model_file, *flags, "--parser", parser_file, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    # From here on, the real faces' statistics must come from the cache.
    monkeypatch.delattr(reference_statistics, "compute_feature_statistics")
    assert run_cli("evaluate", untrained_file, *flags, "--json") == 0
    untrained_report = json.loads(capsys.readouterr().out)
    for name in ("frechet", "kid", "class_share_distance"):
        assert 5 * abs(report[name]) < untrained_report[name], name
    assert report["view_label_agreement"] > 0.85
    assert report["colour_change_by_texture"] > 2 * report["colour_change_by_shape"]
    assert {"count": 40, "real_count": 48, "is_fid": False}.items() <= report["protocol"].items()

    views = [sphere_model.render(face) for face in sphere_model.sample(range(40))]
    agreement = consistency.compute_parser_agreement(load_parser(parser_file), views)
    assert {name: report[name] for name in agreement} == pytest.approx(agreement, abs=1e-3)
    assert 0 <= report["parser_miou"] <= report["parser_accuracy"] < 1

    assert run_cli("evaluate", sphere_model_file, *flags) == 0
    assert "not FID" in capsys.readouterr().out
    status = run_cli("evaluate", sphere_model_file, *common_flags)  # with the default network
    assert "Inception" in read_error_message(capsys, status)


@pytest.mark.parametrize(("depth_scale", "defect"), [(1, None), (0.2, "flat"), (-1, "hollow")])
def test_depth_metrics_detect_flat_and_hollow_heads(sphere_model, depth_scale, defect, monkeypatch):
    heads = SyntheticHeads(8, 16, seed=5)
    depths = (depth_scale * heads.portrait(index, np.zeros(2)).depth for index in range(8))
    renderer = ShardedRenderer(sphere_model, None, 16, 6)
    monkeypatch.setattr(renderer, "render_views", lambda _: [View(0, 0, x, 0) for x in depths])
    metrics = consistency.compute_depth_metrics(renderer, [])
    assert metrics["relief"] == pytest.approx(depth_scale, abs=0.15)
    assert metrics["flat_share"] == (defect == "flat")
    assert metrics["hollow_share"] == (defect == "hollow")
    assert (metrics["depth_error"] < 0.5) == (defect is None)
