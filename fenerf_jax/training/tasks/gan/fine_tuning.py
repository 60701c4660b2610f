"""Starts a GAN run from another model's weights."""

import dataclasses

import jax
import numpy as np
from etils import epath

from fenerf_jax.config.schema import GanRunConfig
from fenerf_jax.errors import UserError
from fenerf_jax.io.model_file import read_model
from fenerf_jax.io.paths import resolve_path
from fenerf_jax.training.checkpoints import CheckpointManager
from fenerf_jax.training.run_config import is_run_directory, read_run_config
from fenerf_jax.training.tasks.gan.initialization import init_gan_state
from fenerf_jax.training.train_state import GanState, NetworkState
from fenerf_jax.utils.console import print_message


def load_initial_weights(config: GanRunConfig, state: GanState) -> GanState:
    """Returns `state` with the generator of `train.init_from`, and its discriminators if any."""
    path = resolve_path(config.train.init_from)
    source = read_model(path)
    for name, expected in dataclasses.asdict(source.config.generator).items():
        if (actual := getattr(config.generator, name)) != expected:
            raise UserError(
                f"generator.{name} is {actual!r}; expected {expected!r}, to start from {path}."
            )
    trained = _read_discriminators(path, config)
    print_message(f"Starting from {path}, with {'its' if trained else 'new'} discriminators.")
    discriminators = dict(state.discriminators)
    for name in discriminators.keys() & trained.keys():
        # The two runs may have layers for different resolutions.
        layers = discriminators[name].params.items()
        params = {layer: trained[name].params.get(layer, initial) for layer, initial in layers}
        discriminators[name] = discriminators[name]._replace(params=params)
    return state.replace(
        generator=state.generator._replace(params=source.params),
        ema_params=jax.tree.map(np.copy, source.params),
        discriminators=discriminators,
    )


def _read_discriminators(path: epath.Path, config: GanRunConfig) -> dict[str, NetworkState]:
    """Returns those of the latest checkpoint, or none unless `path` is a run with equal widths."""
    if not is_run_directory(path):
        return {}
    source, _ = read_run_config(path)
    if not isinstance(source, GanRunConfig) or source.discriminator != config.discriminator:
        return {}
    checkpoints = CheckpointManager(path, source.train)
    state = checkpoints.restore_latest_valid(init_gan_state(source), checkpoints.list_steps())
    return state.discriminators if state else {}
