"""Maps a run's config to its task."""

from fenerf_jax.config.runs import EncoderRunConfig, ParserRunConfig, RunConfig
from fenerf_jax.training.tasks.base import Task
from fenerf_jax.training.tasks.encoder import EncoderTask
from fenerf_jax.training.tasks.gan.task import GanTask
from fenerf_jax.training.tasks.parser import ParserTask


def create_task(config: RunConfig) -> Task:
    if isinstance(config, ParserRunConfig):
        return ParserTask(config)
    return EncoderTask(config) if isinstance(config, EncoderRunConfig) else GanTask(config)
