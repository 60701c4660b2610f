"""The stages of a run. Each has its own compiled step."""

import abc
import bisect
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """What the training loop needs to know about a stage of any task.

    Attributes:
        start: The number of steps completed when the stage begins.
        resolution: The image resolution.
        batch: The batch size over all devices.
    """

    start: int
    resolution: int
    batch: int

    def estimate_step_cost(self) -> int:
        """Returns a step's duration, relative to the run's other stages."""
        return self.batch


@dataclass(frozen=True)
class GanStage(Stage):
    """One stage of progressive adversarial training.

    Attributes:
        samples: The number of samples per ray: half coarse and half fine.
        backward_share: The fraction of the samples that the backward pass differentiates.
        generator_rate: The generator's learning rate.
        image_rate: The image discriminator's learning rate.
        semantic_rate: The semantic discriminator's learning rate.
        feature_weight: The norm of the feature discriminator's gradient on each fake, relative to
            that of the image discriminator. 0 omits it.
    """

    samples: int
    backward_share: float
    generator_rate: float
    image_rate: float
    semantic_rate: float
    feature_weight: float

    def estimate_step_cost(self) -> int:
        # Fitted to CPU timings. Larger images use the hardware better.
        return round(self.batch * self.resolution**1.5 * (self.samples + 24))


class StageSchedule[StageType: Stage](abc.ABC):
    @abc.abstractmethod
    def get_stages(self) -> tuple[StageType, ...]:
        """Returns the stages in order."""

    def get_stage(self, steps_done: int) -> StageType:
        """Returns the stage of the step that follows `steps_done` steps."""
        stages = self.get_stages()
        return stages[bisect.bisect_right(stages, steps_done, key=lambda stage: stage.start) - 1]

    def sum_before_step(self, steps_done: int, per_step: Callable[[StageType], int]) -> int:
        """Returns the sum of `per_step(stage)` over the first `steps_done` steps."""
        stages = self.get_stages()
        ends = (*(stage.start for stage in stages[1:]), steps_done)
        return sum(
            per_step(stage) * max(min(end, steps_done) - stage.start, 0)
            for stage, end in zip(stages, ends, strict=True)
        )


@dataclass(frozen=True)
class SingleStage(StageSchedule[Stage]):
    """The schedule of a supervised run."""

    resolution: int
    batch: int

    def get_stages(self) -> tuple[Stage, ...]:
        return (Stage(0, self.resolution, self.batch),)
