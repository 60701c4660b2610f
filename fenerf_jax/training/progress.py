"""Progress output of training and compilation. Only the first host shows it."""

import sys
from collections.abc import Callable

from tqdm import tqdm

from fenerf_jax.config.runs import RunConfig
from fenerf_jax.config.stages import Stage
from fenerf_jax.distributed import is_first_host


class ProgressBar:
    """Weights each step by its stage's cost, so that the time estimate covers later stages."""

    def __init__(self, config: RunConfig, steps_done: int) -> None:
        self._last_step = config.train.steps
        initial, total = (
            config.stages.sum_before_step(step, lambda stage: stage.estimate_step_cost())
            for step in (steps_done, self._last_step)
        )
        self._bar = tqdm(
            desc=self._format_title(steps_done),
            initial=initial,
            total=total,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left",
            smoothing=0.05,
            mininterval=_get_refresh_interval(),
            miniters=0,
            disable=not is_first_host() or steps_done >= self._last_step,
        )

    def update(self, stage: Stage, steps_done: int) -> None:
        self._bar.set_description_str(self._format_title(steps_done), refresh=False)
        self._bar.update(stage.estimate_step_cost())

    def close(self) -> None:
        self._bar.close()

    def _format_title(self, steps_done: int) -> str:
        return f"Step {steps_done:,} of {self._last_step:,}"


def show_elapsed_time(title: str, wait: Callable[[float], bool]) -> None:
    """Shows a running clock until `wait(timeout)` returns True, unless it does so at once."""
    if wait(0):
        return
    with tqdm(desc=title, bar_format="{desc}: {elapsed}", disable=not is_first_host()) as bar:
        while not wait(_get_refresh_interval()):
            bar.refresh()


def _get_refresh_interval() -> float:
    """Returns seconds. Without a terminal they are many, so that a job's log stays short."""
    return 1 if sys.stderr.isatty() else 30
