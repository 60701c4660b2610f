"""The configs of supervised runs, and the config class of each `task`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fenerf_jax.config.schema import (
    ComputeConfig,
    Count,
    CountOrZero,
    EncodersConfig,
    Fraction,
    GanRunConfig,
    ParserConfig,
    SourceConfig,
    TrainConfig,
    Weight,
)
from fenerf_jax.config.stages import SingleStage
from fenerf_jax.config.validation import Range


@dataclass(frozen=True)
class FitConfig:
    """Supervised training by AdamW, with a warm-up and a cosine decay.

    Attributes:
        batch: The batch size over all devices.
        rate: The peak learning rate.
        warmup_steps: The length of the warm-up.
        decay_steps: The step at which the cosine decay ends.
        weight_decay: AdamW's weight decay.
        pretrained: The backbone's initial weights: a Hugging Face name, a file, or empty for none.
        pretrained_rate_scale: The learning rate multiplier of a pretrained backbone.
    """

    batch: Annotated[int, Range(1, 65_536)] = 16
    rate: Weight = 2e-3
    warmup_steps: CountOrZero = 40
    decay_steps: Count = 2000
    weight_decay: Weight = 0.01
    pretrained: str = "timm/resnet18.a1_in1k"
    pretrained_rate_scale: Weight = 0.15


@dataclass(frozen=True)
class AugmentConfig:
    """The parser's data augmentation.

    Attributes:
        zoom: The maximum scale factor.
        roll_degrees: The maximum in-plane rotation.
        shift: The maximum translation, as a fraction of the resolution.
        colour: The maximum color jitter.
    """

    zoom: Annotated[float, Range(1, 4)] = 1.6
    roll_degrees: Annotated[float, Range(0, 180)] = 40.0
    shift: Annotated[float, Range(0, 0.5)] = 0.15
    colour: Annotated[float, Range(0, 1)] = 0.3


@dataclass(frozen=True)
class EncoderLossConfig:
    """The encoders' reconstruction loss.

    Attributes:
        resolution: The resolution of the renders.
        backward_share: The fraction of the samples that the backward pass differentiates.
        perceptual_weight: The weight of LPIPS.
        pixel_weight: The weight of the squared pixel error.
        label_weight: The weight of the label loss.
        code_weight: The weight of the codes' distance from their mean.
        vgg: A file of VGG16's weights, or empty to download them.
    """

    resolution: Annotated[int, Range(16, 1024)] = 128
    backward_share: Fraction = 1 / 32
    perceptual_weight: Weight = 1.0
    pixel_weight: Weight = 0.5
    label_weight: Weight = 1.0
    code_weight: Weight = 0.06
    vgg: str = ""


@dataclass(frozen=True)
class SupervisedRunConfig:
    """The settings that parser runs and encoder runs share.

    Attributes:
        seed: The seed of the initial weights, the data order and all sampling.
        data: The dataset.
        fit: The optimizer and its schedule.
        train: The length, logging and checkpointing of the run.
        compute: The performance settings.
    """

    seed: CountOrZero = 0
    data: SourceConfig = SourceConfig()
    fit: FitConfig = FitConfig()
    train: TrainConfig = TrainConfig()
    compute: ComputeConfig = ComputeConfig()


@dataclass(frozen=True)
class ParserRunConfig(SupervisedRunConfig):
    """The config of a face parser's training run.

    Attributes:
        task: Identifies this class in a config file.
        parser: The network's architecture.
        augment: The data augmentation.
    """

    task: Literal["parser"] = "parser"
    parser: ParserConfig = ParserConfig()
    augment: AugmentConfig = AugmentConfig()

    @property
    def stages(self) -> SingleStage:
        return SingleStage(self.parser.resolution, self.fit.batch)


@dataclass(frozen=True)
class EncoderRunConfig(SupervisedRunConfig):
    """The config of a run that trains the encoders of a frozen generator.

    Attributes:
        task: Identifies this class in a config file.
        model: The generator's run directory or model file.
        encoder: The networks' architecture.
        loss: The reconstruction loss.
    """

    task: Literal["encoder"] = "encoder"
    model: str = ""
    encoder: EncodersConfig = EncodersConfig()
    loss: EncoderLossConfig = EncoderLossConfig()

    @property
    def stages(self) -> SingleStage:
        return SingleStage(self.loss.resolution, self.fit.batch)


RunConfig = GanRunConfig | ParserRunConfig | EncoderRunConfig
RUN_CONFIG_CLASSES: dict[str, type[RunConfig]] = {
    "generator": GanRunConfig,
    "parser": ParserRunConfig,
    "encoder": EncoderRunConfig,
}
