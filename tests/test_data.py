"""The dataset cache, the input pipeline, preprocessing and the synthetic heads."""

import contextlib
import dataclasses
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from fenerf_jax.class_sets import CLASS_IDS, CLASS_NAMES, MIRRORED_IDS, classify_pixels
from fenerf_jax.config.schema import CameraConfig, DataConfig, SourceConfig
from fenerf_jax.data import cartoon
from fenerf_jax.data.dataset import prepare_dataset
from fenerf_jax.data.examples import Example, preprocess_examples
from fenerf_jax.data.pipeline import make_batch_iterator
from fenerf_jax.data.sources import open_data_source
from fenerf_jax.data.synthetic import SyntheticHeads, render_portrait
from fenerf_jax.errors import UserError
from fenerf_jax.io.images import encode_mask_png
from fenerf_jax.rendering.cameras import cast_rays
from tests.support import make_tiny_config, run_cli

HEADS = SyntheticHeads(40, 64)


@pytest.fixture
def dataset_directory(tmp_path):
    directory = tmp_path / "my faces é"
    assert run_cli("data", "synthetic", "--count", 3, "--resolution", 64, "--out", directory) == 0
    return directory


def open_source(directory):
    return open_data_source(SourceConfig(str(directory), size=64), 0.8, CameraConfig())


@dataclasses.dataclass
class ListSource:
    examples: list[Example]
    identity = fingerprint = "list"

    @property
    def size(self):
        return len(self.examples[0].mask)

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        return self.examples[index]


def prepare_indexed_records(count, cache_directory):
    """Each photo is filled with its index. A mask's first column is 1 only after a flip."""
    mask = np.tile(np.uint8([0, 1, 1, 1]), (4, 1))
    examples = [Example(np.full((4, 4, 3), i, np.uint8), mask) for i in range(count)]
    return prepare_dataset(ListSource(examples), str(cache_directory))


def read_batches(config, records, start, count, **sharding):
    with contextlib.closing(make_batch_iterator(config, records, start, **sharding)) as batches:
        return [next(batches) for _ in range(count)]


def test_written_pairs_round_trip_without_second_crop(dataset_directory):
    assert Image.open(dataset_directory / "masks" / "000002.png").mode == "P"
    np.testing.assert_equal(open_source(dataset_directory)[2], HEADS[2])


def test_cache_is_reused_until_a_file_changes(dataset_directory, tmp_path, capsys):
    def prepare_first_mask():
        """Returns (the first mask, whether the cache was rebuilt)."""
        records = prepare_dataset(open_source(dataset_directory), str(tmp_path / "cache"))
        return records.read_batch(np.arange(1)).mask[0], "Preparing" in capsys.readouterr().err

    np.testing.assert_equal(prepare_first_mask(), (HEADS[0].mask, True))
    np.testing.assert_equal(prepare_first_mask(), (HEADS[0].mask, False))
    (dataset_directory / "masks" / "000000.png").write_bytes(encode_mask_png(HEADS[5].mask))
    np.testing.assert_equal(prepare_first_mask(), (HEADS[5].mask, True))


def test_prepare_preserves_order_across_splits(tmp_path, monkeypatch):
    monkeypatch.setattr("fenerf_jax.data.dataset._MAX_SPLIT_BYTES", 3 * 4 * 64**2)
    # Above this size TFDS would import TensorFlow.
    monkeypatch.setattr("tensorflow_datasets.core.shuffle.MAX_MEM_BUFFER_SIZE", 140_000)
    records = prepare_dataset(HEADS, str(tmp_path))
    actual = records.read_batch(np.arange(len(records)))
    np.testing.assert_equal(list(zip(*actual, strict=True)), [HEADS[i] for i in range(len(HEADS))])


def test_prepare_rejects_truncated_cache(tmp_path):
    prepare_indexed_records(3, tmp_path)
    (path,) = tmp_path.rglob("records.raw")
    path.write_bytes(path.read_bytes()[:128])
    with pytest.raises(UserError, match=r"has 128 bytes; expected 384\. Delete"):
        prepare_indexed_records(3, tmp_path)
    shutil.rmtree(path.parent)
    assert len(prepare_indexed_records(3, tmp_path)) == 3


def test_batches_depend_only_on_step_and_are_sharded_by_host(tmp_path):
    config = make_tiny_config({"data.flip": "never"})
    records = prepare_indexed_records(20, tmp_path)
    batches = read_batches(config, records, 0, 8)
    assert [len(batch.photo) for batch in batches] == [8] * 5 + [4] * 3
    indices = np.concatenate([batch.photo[:, 0, 0, 0] for batch in batches])
    assert sorted(indices[:20]) == sorted(indices[20:40]) == list(range(20))
    assert list(indices[:20]) != list(indices[20:40])
    shards = [
        read_batches(config, records, 6, 1, host_index=host, host_count=2)[0].photo
        for host in (0, 1)
    ]
    np.testing.assert_array_equal(np.concatenate(shards), batches[6].photo)


@pytest.mark.parametrize(
    ("seed", "step", "expected_indices", "expected_flips"),
    [
        (0, 0, [1, 2, 4, 5, 9, 7, 10, 6], [0, 0, 1, 0, 1, 0, 1, 1]),
        (0, 4, [9, 4, 6, 9, 10, 0, 1, 7], [1, 0, 0, 0, 0, 1, 0, 1]),
        (0, 1000, [7, 3, 4, 9], [1, 0, 0, 0]),
        (7, 0, [7, 9, 0, 8, 4, 2, 5, 6], [1, 0, 0, 1, 1, 0, 0, 0]),
        (7, 1000, [9, 3, 4, 2], [0, 0, 0, 1]),
    ],
)
def test_order_and_flips_match_release_0_2_0(
    seed, step, expected_indices, expected_flips, tmp_path
):
    config = make_tiny_config({"seed": seed, "data.flip": "swap_labels"})
    (batch,) = read_batches(config, prepare_indexed_records(11, tmp_path), step, 1)
    assert batch.photo[:, 0, 0, 0].tolist() == expected_indices
    assert batch.mask[:, 0, 0].tolist() == expected_flips


@pytest.mark.parametrize(
    ("hosts", "device_count", "padded_sizes"),
    [(1, 4, (8, 4)), (1, 3, (9, 6)), (3, 6, (12, 6)), (2, 16, (16, 16))],
)
def test_padding_repeats_the_batch_without_changing_later_steps(
    hosts, device_count, padded_sizes, tmp_path
):
    config, records = make_tiny_config(), prepare_indexed_records(11, tmp_path)
    shards = [
        read_batches(
            config, records, 4, 2, host_index=host, host_count=hosts, device_count=device_count
        )
        for host in range(hosts)
    ]
    for step, unpadded in enumerate(read_batches(config, records, 4, 2)):
        positions = np.arange(padded_sizes[step]) % len(unpadded.photo)
        for host, local in enumerate(np.split(positions, hosts)):
            np.testing.assert_equal(shards[host][step], [array[local] for array in unpadded])


@pytest.mark.parametrize(
    ("flip", "label_map"),
    [("swap_labels", MIRRORED_IDS), ("keep_labels", np.arange(len(CLASS_NAMES)))],
)
def test_flip_mirrors_photo_and_maps_every_class(flip, label_map, tmp_path):
    photo = np.arange(75, dtype=np.uint8).reshape(5, 5, 3)
    mask = np.arange(25, dtype=np.uint8).reshape(5, 5) % len(CLASS_NAMES)
    records = prepare_dataset(ListSource([Example(photo, mask)]), str(tmp_path))
    (batch,) = read_batches(make_tiny_config({"data.flip": flip}), records, 0, 1)
    original, mirrored = (photo, mask), (photo[:, ::-1], label_map[mask[:, ::-1]])
    expected = [mirrored if flipped else original for flipped in (0, 0, 1, 0, 1, 0, 1, 1)]
    np.testing.assert_equal(list(zip(*batch, strict=True)), expected)


@pytest.mark.parametrize(
    ("flip", "expected_signs"), [("swap_labels", {1}), ("keep_labels", {-1, 1})]
)
def test_flip_keeps_left_eye_on_image_right_only_if_labels_swap(flip, expected_signs, tmp_path):
    records = prepare_dataset(ListSource([HEADS[1]]), str(tmp_path))
    batches = read_batches(make_tiny_config({"data.flip": flip}), records, 0, 2)
    masks = np.concatenate([batch.mask for batch in batches])
    assert len(np.unique(masks, axis=0)) == 2
    left, right = (
        [np.nonzero(mask == CLASS_IDS[eye])[1].mean() for mask in masks]
        for eye in ("l_eye", "r_eye")
    )
    assert set(np.sign(np.subtract(left, right))) == expected_signs
    assert np.flatnonzero(np.arange(19) != MIRRORED_IDS).tolist() == [4, 5, 6, 7, 8, 9]


def test_preprocess_downsamples_hard_and_soft_labels():
    batch = Example(jnp.full((1, 2, 2, 3), 255, np.uint8), jnp.uint8([[[0, 1], [13, 13]]]))
    rgb, labels = preprocess_examples(DataConfig(), 19, 1, batch)
    assert rgb.ravel().tolist() == [1] * 3
    assert labels.ravel().tolist() == np.eye(19)[13].tolist()
    soft_config = DataConfig(background="black", soft_labels=True)
    rgb, labels = preprocess_examples(soft_config, 18, 1, batch)
    np.testing.assert_allclose(rgb, 0.75)
    np.testing.assert_allclose(labels.ravel(), np.eye(18)[0] / 4 + np.eye(18)[12] / 2)


@pytest.mark.parametrize("channels", [18, 19])
def test_transparent_ray_is_classified_as_background(channels):
    logits = np.zeros((2, channels), np.float32)
    logits[:, -1] = 0.01, 0.9
    assert classify_pixels(logits, np.float32([0.02, 1])).tolist() == [0, 18]


def test_synthetic_heads_cover_classes_and_sometimes_have_glasses():
    classes = [{CLASS_NAMES[i] for i in np.unique(HEADS[n].mask)} for n in range(len(HEADS))]
    assert set(CLASS_NAMES) - set.union(*classes) == {"hat", "ear_r", "neck_l"}
    assert 0 < sum("eye_g" in names for names in classes) < len(HEADS) / 2


def test_synthetic_heads_are_multi_view_consistent():
    rng, camera = np.random.default_rng(0), CameraConfig()
    head = cartoon.sample_head_shape(rng), cartoon.sample_head_colors(rng)

    def unproject_class(class_name, yaw):
        view = render_portrait(camera, 128, *head, np.array([yaw, 0.0]))
        origin, directions = map(np.asarray, cast_rays(camera, 128, jnp.array([yaw, 0])))
        is_selected = view.mask.ravel() == CLASS_IDS[class_name]
        return origin + view.depth.ravel()[is_selected, None] * directions[is_selected]

    for class_name in ("l_eye", "l_lip"):
        offsets = unproject_class(class_name, 0.3)[:, None] - unproject_class(class_name, 0.0)
        nearest_distances = np.linalg.norm(offsets, axis=-1).min(1)
        assert np.median(nearest_distances) < 0.0015  # A pixel is 0.0016 wide.
    nose_z, eye_z = (
        unproject_class(class_name, 0.0)[:, 2].max() for class_name in ("nose", "l_eye")
    )
    assert nose_z > eye_z + 0.01
