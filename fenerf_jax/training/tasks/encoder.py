"""Trains the inversion encoders through the frozen generator (FENeRF's supplement, section 2)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array

from fenerf_jax import visualization
from fenerf_jax.class_sets import CLASS_NAMES, remove_background
from fenerf_jax.config.runs import EncoderRunConfig
from fenerf_jax.data.dataset import Records, get_preview_examples
from fenerf_jax.data.examples import Example
from fenerf_jax.editing.inversion_init import initialize_face
from fenerf_jax.editing.targets import InversionTarget
from fenerf_jax.errors import UserError
from fenerf_jax.io.model_archive import compute_fingerprint
from fenerf_jax.io.model_file import StoredModel, StoredNetwork, read_model, write_model
from fenerf_jax.io.pretrained import load_lpips_weights
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.latent_space import LATENT_NAMES, compute_code_distance
from fenerf_jax.losses import LossWeights, ReconstructionTarget, compute_reconstruction_loss
from fenerf_jax.model import Model
from fenerf_jax.nets import lpips
from fenerf_jax.nets.discriminator import estimate_pose
from fenerf_jax.nets.encoder import encode_images, get_encoder_specs
from fenerf_jax.nets.generator import build_field_from_film
from fenerf_jax.nets.layers import resize_images
from fenerf_jax.rendering.cameras import compute_pixel_center_zoom
from fenerf_jax.rendering.compositing import RenderOutput
from fenerf_jax.rendering.kernel_selection import select_field_backend
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.rendering.renderer import render_images
from fenerf_jax.training.tasks.supervised import SupervisedTask
from fenerf_jax.training.train_state import Metrics, SupervisedState
from fenerf_jax.utils.typing import Params

_OUTPUT_LEARNING_RATE_SCALE = 0.02  # The output layer's weights are as small as the codes' std.
_BACKGROUND_PROBABILITY = 0.4  # that an input keeps its background, as a photo with no mask does
_PHOTO_OVERSAMPLING = 4  # Rays are aligned with photos this many times larger than the renders.
_PREVIEW_COUNT = 8


class EncoderTask(SupervisedTask):
    """Minimizes the reconstruction loss of the faces that the encoders predict from photos."""

    config: EncoderRunConfig
    metric_names = ("perceptual", "pixel", "label", "code")

    def __init__(self, config: EncoderRunConfig) -> None:
        self.config, self.model = config, read_model(config.model)
        if not self.model.pose:
            raise UserError(
                f"{config.model} has no discriminator to estimate poses. Use `fenerf export RUN "
                "--step STEP`, or `fenerf import` with discriminator_img.pth beside the generator."
            )
        self.pose_estimator = self.model.pose
        self.crop, self.camera = self.model.config.crop, self.model.config.camera
        self.black_background = self.model.config.background == "black"
        self.latent_statistics = Model(self.model).latent_statistics

    def get_param_specs(self) -> Params:
        return get_encoder_specs(self.config.encoder, self.model.config.generator)

    def get_fpn_params(self, params: Params) -> list[Params]:
        return [params[name]["pyramid"] for name in LATENT_NAMES]

    def read_params(self, source: str) -> Params:
        if not (encoders := read_model(source).encoders):
            raise UserError(
                f"train.init_from is {source}, which has no encoders; expected an encoder run."
            )
        return encoders.params

    def get_learning_rate_scale(self, path: Sequence[str]) -> float:
        if "out" in path:
            return _OUTPUT_LEARNING_RATE_SCALE
        return super().get_learning_rate_scale(path)

    def select_backend(self, device: jax.Device) -> BackendConfig:
        return select_field_backend(device, self.config.compute, self.model.config.generator)

    def init_state(self) -> SupervisedState:
        """Returns encoders that predict the mean code plus steps along the mapping's axes."""
        state = super().init_state()
        for name, statistics in self.latent_statistics.items():
            layer = state.network.params[name]["out"]
            axes = statistics.axes.reshape(len(statistics.axes), -1)[: len(layer["kernel"])]
            layer["kernel"] *= 0.1 * statistics.std.min()
            layer["kernel"][: len(axes)] = axes
            layer["bias"][:] = statistics.mean.ravel()
        frozen = {"generator": self.model.params, "pose": self.pose_estimator.params}
        if self.config.loss.perceptual_weight:
            frozen["vgg"] = load_lpips_weights(self.config.loss.vgg)
        return state.replace(frozen=frozen)

    def validate_restored_state(self, state: SupervisedState) -> SupervisedState:
        if compute_fingerprint(state.frozen["generator"]) != compute_fingerprint(self.model.params):
            raise UserError(
                f"{self.config.model} is not the generator that this run began with. "
                "Name the run's own model.safetensors with --config.model, or another --workdir."
            )
        return state

    def compute_loss(
        self,
        backend_config: BackendConfig,
        frozen: Params,
        params: Params,
        examples: Example,
        keys: Array,
    ) -> tuple[Array, Metrics]:
        """Returns each example's reconstruction loss, and its terms."""
        uniforms = jax.vmap(lambda key: jax.random.uniform(key, (2,)))(keys)
        sampling_offset, keep_background = uniforms[:, 0], uniforms[:, 1] < _BACKGROUND_PROBABILITY
        photos = examples.photo / 255
        rgb = remove_background(photos, examples.mask) if self.black_background else photos
        poses = estimate_pose(self.pose_estimator.config, backend_config, frozen["pose"], rgb)
        inputs = jnp.where(keep_background[:, None, None, None], photos, rgb)
        films = encode_images(
            self.config.encoder, self.model.config.generator, backend_config, params, inputs, poses
        )
        codes = {name: film.pack() for name, film in zip(LATENT_NAMES, films, strict=True)}

        vgg = frozen.get("vgg")
        output = self._render_codes(backend_config, frozen, codes, poses, sampling_offset)
        target = self._make_target(backend_config, vgg, rgb, examples.mask)
        code_distance = compute_code_distance(self.latent_statistics, codes)
        return compute_reconstruction_loss(
            backend_config, vgg, self._get_loss_weights(), output, target, code_distance
        )

    def to_stored_model(self, state: SupervisedState) -> StoredModel:
        """Returns the generator's model with the trained encoders added."""
        encoders = StoredNetwork(self.config.encoder, state.network.params)
        return self.model._replace(encoders=encoders)

    def export_model(self, path: epath.Path, state: SupervisedState) -> None:
        write_model(path, self.to_stored_model(state))

    def render_samples(self, state: SupervisedState, records: Records) -> visualization.ImageArray:
        """Returns a grid whose rows are photos, reconstructions, their labels and novel views."""
        model = Model(self.to_stored_model(state), self.config.compute)
        display_options = visualization.DisplayOptions(resolution=self.config.data.size)
        columns = []
        for photo, mask in zip(*get_preview_examples(records, _PREVIEW_COUNT), strict=True):
            image = remove_background(photo, mask) if self.black_background else photo
            target = InversionTarget(image / np.float32(255), None, False, "cropped")
            face = initialize_face(model, target, use_encoders=True)
            tiles = display_options.render_tiles(model, face, None, None)
            novel_yaw = face.yaw + self.camera.yaw_spread
            novel_view = display_options.render_tiles(model, face, novel_yaw, 0.0)[0]
            columns.append([image, *tiles, novel_view])
        return visualization.make_image_grid(list(zip(*columns, strict=True)))

    def _render_codes(
        self,
        backend_config: BackendConfig,
        frozen: Params,
        codes: dict[str, Array],
        poses: Array,
        sampling_offset: Array,
    ) -> RenderOutput:
        """Returns the frozen generator's renders of `codes`, at the resolution of the loss."""
        model_config, resolution = self.model.config, self.config.loss.resolution
        field = build_field_from_film(
            model_config.generator, frozen["generator"]["field"], codes["shape"], codes["texture"]
        )
        options = RenderOptions.from_sample_count(
            self.camera, backend_config, model_config.samples, self.config.loss.backward_share
        )
        zoom = compute_pixel_center_zoom(resolution, _PHOTO_OVERSAMPLING * resolution)
        return render_images(
            options, field, poses, resolution, sampling_offset=sampling_offset, zoom=zoom
        )

    def _make_target(
        self, backend_config: BackendConfig, vgg: Params | None, rgb: Array, masks: Array
    ) -> ReconstructionTarget:
        """Returns the photos and masks at the resolution of the loss, with LPIPS features."""
        resolution = self.config.loss.resolution
        rgb = resize_images(rgb, resolution)
        class_fractions = resize_images(jax.nn.one_hot(masks, len(CLASS_NAMES)), resolution)
        features = None if vgg is None else lpips.extract_features(backend_config, vgg, rgb)
        return ReconstructionTarget(rgb, class_fractions, features)

    def _get_loss_weights(self) -> LossWeights:
        config = self.config.loss
        return LossWeights(
            perceptual=config.perceptual_weight,
            pixel=config.pixel_weight,
            label=config.label_weight,
            code=config.code_weight,
        )
