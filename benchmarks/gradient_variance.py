"""Measures the variance that the sampled backward pass adds to the generator's gradient.

It is reported as a fraction of the exact gradient's variance between faces. Both fall in proportion
to the batch size, so the fraction holds for any batch. Two independent sampling offsets on one face
give the added variance, and the rest of the total variance is the exact gradient's.
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.parity import jit_on_one_device, pack_discriminator
from fenerf_jax import runtime
from fenerf_jax.config.loading import load_config
from fenerf_jax.config.schema import GanRunConfig
from fenerf_jax.config.stages import GanStage
from fenerf_jax.io.paths import resolve_path
from fenerf_jax.kernels.backend import get_backend_config
from fenerf_jax.nets.layers import resize_images
from fenerf_jax.training.checkpoints import CheckpointManager
from fenerf_jax.training.run_config import read_run_config
from fenerf_jax.training.tasks.gan.gradients import (
    compute_generator_objective,
    make_discriminator_inputs,
)
from fenerf_jax.training.tasks.gan.initialization import init_gan_state
from fenerf_jax.training.tasks.gan.step import render_fakes, sample_generator_inputs
from fenerf_jax.training.tasks.gan.step_config import StepConfig
from fenerf_jax.training.train_state import GanState


def group_gradients(gradients: Any) -> dict[str, np.ndarray]:
    """Returns the whole gradient and three parts of it, as vectors."""
    field = gradients["field"]
    groups = {
        "all": gradients,
        "trunk": [x for name, x in field.items() if name.startswith("trunk")],
        "color": [x for name, x in field.items() if name.startswith("colour")],
        "grid": field.get("grid", np.zeros(1)),
    }
    return {
        name: np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])
        for name, tree in groups.items()
    }


def make_gradient_function(
    config: GanRunConfig, state: GanState, stage: GanStage
) -> Callable[..., Any]:
    """Returns a function from (key, sampling_offset) to the generator's gradient for one face.

    Renders above the resolution that the discriminators have reached are averaged down to it.
    """
    backend_config = get_backend_config(jax.default_backend())
    trained_stage = config.stages.get_stage(int(state.step) - 1) if state.step else stage
    resolution = min(trained_stage.resolution, stage.resolution)
    loss_stage = next(s for s in config.stages.get_stages() if s.resolution == resolution)
    render_config = StepConfig(config, stage, backend_config)
    loss_config = StepConfig(config, dataclasses.replace(loss_stage, batch=1), backend_config)

    @jit_on_one_device
    def compute_gradient(params: Any, discriminators: Any, key: Any, sampling_offset: Any) -> Any:
        step = jax.numpy.int32(max(int(state.step), stage.start))
        inputs = sample_generator_inputs(render_config, step, key[None])
        inputs = inputs._replace(sampling_offset=sampling_offset[None])

        def render_inputs(params: Any) -> Any:
            fake = render_fakes(render_config, params, inputs)
            return make_discriminator_inputs(*(resize_images(x, resolution) for x in fake[:2]))

        images, pull_back = jax.vjp(render_inputs, params)
        objective = compute_generator_objective(
            loss_config, step, discriminators, images, inputs.pose
        )
        return pull_back(objective[1])[0]

    channels = config.generator.label_channels + 3
    packed = {k: pack_discriminator(x.params, channels) for k, x in state.discriminators.items()}
    return jax.tree_util.Partial(
        compute_gradient, *jax.device_put((state.generator.params, packed))
    )


def measure_added_variance(
    compute_gradient: Callable[..., Any], face_count: int
) -> dict[str, float]:
    """Returns the added variance over the exact gradient's, for each group of parameters."""
    rng, sums = np.random.default_rng(0), dict[str, Any]()
    for face_index in range(face_count):
        first, second = (
            group_gradients(compute_gradient(jax.random.key(face_index), sampling_offset))
            for sampling_offset in rng.random(2, np.float32)
        )
        for name in first:
            mean = (first[name] + second[name]) / 2
            terms = (mean, np.square(mean).sum(), np.square(first[name] - second[name]).sum() / 2)
            sums[name] = [x + y for x, y in zip(sums.get(name, (0, 0, 0)), terms, strict=True)]
    fractions = {}
    for name, (total, squares, differences) in sums.items():
        added = differences / face_count
        exact = (squares - np.square(total).sum() / face_count) / (face_count - 1) - added / 2
        fractions[name] = added / exact
    return fractions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", help="whose stages are measured")
    parser.add_argument("--run", help="a run directory with the networks; default: new ones")
    parser.add_argument("--faces", type=int, default=32)
    parser.add_argument("--share", type=float, help="overrides stages.backward_share")
    parser.add_argument("--stage", type=int, help="the index of a single stage")
    options = parser.parse_args()
    runtime.configure()
    preset = load_config(options.preset)
    config = read_run_config(resolve_path(options.run))[0] if options.run else preset
    state = init_gan_state(config)
    if options.run:
        checkpoints = CheckpointManager(resolve_path(options.run), config.train)
        state = checkpoints.restore(checkpoints.list_steps()[-1], state)
    stages = preset.stages.get_stages()
    for stage in stages if options.stage is None else [stages[options.stage]]:
        stage = dataclasses.replace(stage, backward_share=options.share or stage.backward_share)
        compute_gradient = make_gradient_function(config, state, stage)
        fractions = measure_added_variance(compute_gradient, options.faces)
        results = ", ".join(f"{name} {fraction:.1%}" for name, fraction in fractions.items())
        title = f"{stage.resolution} px x {stage.samples}, 1/{1 / stage.backward_share:.3g}"
        print(f"{title}: {results}", flush=True)


if __name__ == "__main__":
    main()
