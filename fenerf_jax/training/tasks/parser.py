"""Trains the face parser, which segments photos into the 19 classes."""

import functools

import jax
import numpy as np
import optax
from etils import epath
from jaxtyping import Array
from PIL import Image

from fenerf_jax import visualization
from fenerf_jax.class_sets import CLASS_NAMES, PALETTE
from fenerf_jax.config.runs import ParserRunConfig
from fenerf_jax.data.alignment import crop_mask, get_center_crop
from fenerf_jax.data.augment import IGNORE_LABEL, augment_example
from fenerf_jax.data.dataset import Records, get_preview_examples
from fenerf_jax.data.examples import Example
from fenerf_jax.io.model_file import StoredNetwork, read_parser, write_parser
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.losses import compute_dice_loss
from fenerf_jax.nets.layers import resize_images
from fenerf_jax.nets.parser import compute_parser_logits, get_parser_specs
from fenerf_jax.parsing.parser import Parser
from fenerf_jax.training.tasks.supervised import SupervisedTask
from fenerf_jax.training.train_state import Metrics, SupervisedState
from fenerf_jax.utils.typing import Params

_PREVIEW_COUNT = 8


class ParserTask(SupervisedTask):
    """Minimizes the cross-entropy plus the Dice loss, on augmented photos and masks."""

    config: ParserRunConfig
    metric_names = ("accuracy",)

    def __init__(self, config: ParserRunConfig) -> None:
        self.config = config

    def get_param_specs(self) -> Params:
        return get_parser_specs(self.config.parser)

    def get_fpn_params(self, params: Params) -> list[Params]:
        return [params["pyramid"]]

    def read_params(self, source: str) -> Params:
        return read_parser(source).params

    def compute_loss(
        self,
        backend_config: BackendConfig,
        frozen: Params,
        params: Params,
        examples: Example,
        keys: Array,
    ) -> tuple[Array, Metrics]:
        """Returns each example's loss, and its pixel accuracy."""
        parser_config = self.config.parser
        augment = functools.partial(augment_example, self.config.augment, parser_config.resolution)
        rgb, masks = jax.vmap(augment)(examples, keys)
        logits = compute_parser_logits(parser_config, backend_config, params, rgb)
        # Class fractions sum to 0 outside the photo, which excludes those pixels from both terms.
        target = resize_images(jax.nn.one_hot(masks, len(CLASS_NAMES)), logits.shape[1])
        prediction = jax.nn.softmax(logits) * target.sum(-1, keepdims=True)
        cross_entropy = optax.softmax_cross_entropy(logits, target).mean((1, 2))
        # The Dice loss favors small classes such as eyes and lips, which alignment depends on.
        loss = cross_entropy + compute_dice_loss(prediction, target)
        labels = masks[:, ::2, ::2]  # at the resolution of the logits
        correct_count = (logits.argmax(-1) == labels).sum((1, 2))
        return loss, {"accuracy": correct_count / (labels != IGNORE_LABEL).sum((1, 2))}

    def export_model(self, path: epath.Path, state: SupervisedState) -> None:
        write_parser(path, StoredNetwork(self.config.parser, state.network.params))

    def render_samples(self, state: SupervisedState, records: Records) -> visualization.ImageArray:
        """Returns a grid whose rows are photos, their masks and the predicted masks."""
        photos, masks = get_preview_examples(records, _PREVIEW_COUNT)
        parser = Parser(StoredNetwork(self.config.parser, state.network.params))
        transform = get_center_crop(masks.shape[1:])
        labels = parser.predict_labels([(Image.fromarray(photo), transform) for photo in photos])
        predictions = np.array([crop_mask(ids, transform, masks.shape[-1]) for ids in labels])
        rows = [list(photos), list(PALETTE[masks]), list(PALETTE[predictions])]
        return visualization.make_image_grid(rows)
