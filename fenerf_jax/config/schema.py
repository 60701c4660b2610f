"""The config dataclasses. The defaults are the paper's run on CelebAMask-HQ.

Field names and Literal values are stored in config.json and in model files, so they cannot change.
"""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Literal

from fenerf_jax.config.choices import (
    DatasetFraming,
    FeatureNetwork,
    LabelOrderChoice,
    Precision,
    ProtocolName,
)
from fenerf_jax.config.stages import GanStage, StageSchedule
from fenerf_jax.config.validation import Range

Count = Annotated[int, Range(1, 2**31 - 1)]
CountOrZero = Annotated[int, Range(0, 2**31 - 1)]
Width = Annotated[int, Range(1, 4096)]
Depth = Annotated[int, Range(1, 64)]
Weight = Annotated[float, Range(0, 1e6)]
Decay = Annotated[float, Range(0, 1, exclusive_high=True)]
Fraction = Annotated[float, Range(0, 1, exclusive_low=True)]
Length = Annotated[float, Range(0, 2, exclusive_low=True)]
Angle = Annotated[float, Range(0, 1)]
SampleCount = Annotated[int, Range(6, 512)]
Resolution = Annotated[int, Range(4, 1024)]


@dataclass(frozen=True)
class GeneratorConfig:
    """The architecture of the generator: two mapping networks and a FiLM-SIREN field.

    Attributes:
        code_size: The length of the shape latent, and of the texture latent.
        mapping_width: The width of each mapping network's hidden layers.
        mapping_layers: The number of hidden layers in each mapping network.
        width: The width of the field's layers.
        shape_layers: The number of FiLM-SIREN layers in the trunk.
        texture_layers: The number of FiLM-SIREN layers in the color branch.
        label_layers: The number of linear layers from the trunk to the labels.
        label_channels: The number of label outputs. With 18, background is the absence of a label.
        grid_size: The resolution of the feature grid, or 0 for no grid.
        grid_channels: The number of features in each grid cell.
        half_box: Half the edge length of the cube that the field and the grid span.
        mapping_norm: The mapping networks divide their last hidden layer by this power of its norm.
    """

    code_size: Width = 256
    mapping_width: Width = 256
    mapping_layers: Depth = 4
    width: Width = 256
    shape_layers: Depth = 8
    texture_layers: Depth = 3
    label_layers: Depth = 3
    label_channels: Literal[18, 19] = 19
    grid_size: Annotated[int, Range(0, 256)] = 96
    grid_channels: Annotated[int, Range(1, 128)] = 32
    half_box: Length = 0.12
    mapping_norm: Annotated[float, Range(0, 1)] = 0.0


@dataclass(frozen=True)
class CameraConfig:
    """The camera, at distance 1 from the origin, and the distribution of its poses.

    The identity of synthetic data hashes this class's repr, so the repr must not change.

    Attributes:
        fov_degrees: The field of view.
        near: The depth at which rays start.
        far: The depth at which rays end.
        yaw_spread: The standard deviation of the training yaw, in radians.
        pitch_spread: The standard deviation of the training pitch, in radians.
    """

    fov_degrees: Annotated[float, Range(1, 120)] = 12.0
    near: Length = 0.88
    far: Length = 1.12
    yaw_spread: Angle = 0.3
    pitch_spread: Angle = 0.15


@dataclass(frozen=True)
class DiscriminatorConfig:
    """The architecture of both discriminators.

    Attributes:
        widths: The channel count at each resolution, ending with 8, 4 and 2 px.
    """

    widths: tuple[Width, ...] = (32, 64, 128, 256, 400, 400, 400, 400)


@dataclass(frozen=True)
class SourceConfig:
    """The location and format of a dataset.

    Attributes:
        path: The dataset directory, or empty for synthetic heads.
        synthetic: The number of synthetic heads if `path` is empty.
        cache: The directory for prepared data, or empty for the user's cache directory.
        size: The resolution of the prepared examples.
        label_order: The convention of the masks' class ids.
        framing: Whether the photos are FFHQ-aligned or already cropped as a model's renders.
        flip: Whether to mirror examples at random, and whether to swap left and right labels.
    """

    path: str = "data/CelebAMask-HQ"
    synthetic: Annotated[int, Range(0, 10**6)] = 0
    cache: str = ""
    size: Resolution = 128
    label_order: LabelOrderChoice = "auto"
    framing: DatasetFraming = "auto"
    flip: Literal["swap_labels", "keep_labels", "never"] = "swap_labels"


@dataclass(frozen=True)
class DataConfig(SourceConfig):
    """A dataset and its preprocessing for GAN training.

    Attributes:
        crop: The central fraction of each aligned photo that is kept.
        background: Whether to keep the background or to mask it to black.
        soft_labels: Whether masks are downsampled by averaging instead of by nearest neighbor.
    """

    crop: Fraction = 0.8
    background: Literal["keep", "black"] = "keep"
    soft_labels: bool = False


@dataclass(frozen=True)
class LossConfig:
    """The GAN losses.

    Attributes:
        r1_weight: The R1 penalty is half this times the squared gradient norm on real images.
        r1_every: The interval of lazy R1 in steps. The penalty is scaled by it.
        pose_weight: The weight of the discriminators' pose regression on fakes.
        pose_error: The error function of the pose regression.
        semantic_weight: The semantic discriminator's weight in the generator loss. 0 omits it.
        top_k_floor: The smallest fraction of the fakes that top-k training keeps.
        top_k_interval: The number of steps in which that fraction decays by a factor of 0.99.
        feature_network: The feature discriminator's ResNet-18: a Hugging Face name or a file.
        feature_resolution: The resolution at which that network sees the images.
    """

    r1_weight: Weight = 0.2
    r1_every: Count = 4
    pose_weight: Weight = 3.0
    pose_error: Literal["l1", "squared"] = "l1"
    semantic_weight: Weight = 0.1
    top_k_floor: Fraction = 0.6
    top_k_interval: Count = 2000
    feature_network: str = "timm/resnet18.a1_in1k"
    feature_resolution: Annotated[int, Range(32, 1024)] = 192


@dataclass(frozen=True)
class RecipeConfig:
    """The optimizer settings and schedules of GAN training.

    Attributes:
        clip_norm: The maximum gradient norm of each network.
        adam_beta2: Adam's beta2. Its beta1 is 0.
        average_decay: The decay of the generator's exponential moving average.
        mapping_rate_scale: The learning rate multiplier of the mapping networks.
        density_rate_scale: The learning rate multiplier of the density layer.
        grid_rate_scale: The learning rate multiplier of the feature grid.
        noise_steps: The number of steps over which the density noise decays from 1 to 0.
        fade_steps: The number of steps over which the discriminators fade in a new resolution.
        decay_start: The step at which the learning rates start to decay linearly.
        decay_steps: The length of that decay, or 0 for constant learning rates.
        decay_floor: The final learning rate multiplier.
        augment: The strength of differentiable augmentation, or 0 for none.
    """

    clip_norm: Annotated[float, Range(0, 1e6, exclusive_low=True)] = 10.0
    adam_beta2: Decay = 0.9
    average_decay: Decay = 0.999
    mapping_rate_scale: Weight = 1.0
    density_rate_scale: Weight = 1.0
    grid_rate_scale: Weight = 1.0
    noise_steps: CountOrZero = 5000
    fade_steps: CountOrZero = 10_000
    decay_start: CountOrZero = 0
    decay_steps: CountOrZero = 0
    decay_floor: Annotated[float, Range(0, 1)] = 0.1
    augment: Annotated[float, Range(0, 1)] = 0.0


@dataclass(frozen=True)
class StagesConfig(StageSchedule[GanStage]):
    """The training schedule. Each field of `GanStage` has one value per stage, or one for all."""

    start: tuple[CountOrZero, ...] = (0, 20_000, 50_000)
    resolution: tuple[Resolution, ...] = (32, 64, 128)
    batch: tuple[Annotated[int, Range(1, 65_536)], ...] = (40, 24, 24)
    samples: tuple[SampleCount, ...] = (24, 48, 48)
    backward_share: tuple[Annotated[float, Range(0.001, 1)], ...] = (1 / 6, 1 / 20, 1 / 32)
    generator_rate: tuple[Weight, ...] = (6e-5, 6e-5, 2e-5)
    image_rate: tuple[Weight, ...] = (2e-4, 2e-4, 5e-5)
    semantic_rate: tuple[Weight, ...] = (2e-4, 2e-4, 2e-5)
    feature_weight: tuple[Weight, ...] = (0.0,)

    def get_stages(self) -> tuple[GanStage, ...]:
        """Returns the stages in order, with single values broadcast to all of them."""
        stage_count = len(self.start)
        fields = (values * (stage_count // len(values)) for values in dataclasses.astuple(self))
        return tuple(GanStage(*values) for values in zip(*fields, strict=True))


@dataclass(frozen=True)
class TrainConfig:
    """The length, logging and checkpointing of a run.

    Attributes:
        steps: The step after which training stops.
        minutes: The wall time after which training saves and stops, or 0 for no limit.
        checkpoint_every: The number of steps between checkpoints.
        keep_checkpoints: The number of recent checkpoints to keep.
        milestone_every: Checkpoints at multiples of this step are never deleted.
        log_every: The number of steps between metric logs.
        sample_every: The number of steps between sample images.
        init_from: A run directory or model file to fine-tune, or empty.
        profile_at: The first step of a short profiler trace, or 0 for none.
        skip_patience: The number of consecutive non-finite steps that aborts the run.
        density_patience: The number of consecutive steps of collapsed density that aborts the run.
    """

    steps: Count = 200_000
    minutes: Weight = 0.0
    checkpoint_every: Count = 1000
    keep_checkpoints: Annotated[int, Range(2, 10_000)] = 3
    milestone_every: Count = 25_000
    log_every: Count = 100
    sample_every: Count = 1000
    init_from: str = ""
    profile_at: CountOrZero = 0
    skip_patience: Count = 20
    density_patience: Count = 1000


@dataclass(frozen=True)
class EvaluationConfig:
    """The evaluation of a generator against real faces.

    Attributes:
        every: The number of steps between evaluations during training, or 0 for none.
        protocol: The named set of sample counts and preprocessing.
        features: The feature network. Only "fid" gives FID and KID.
        weights: A file of the network's weights, or empty to download them.
        count: The number of generated faces, or 0 for the protocol's.
        resolution: The image resolution, or 0 for the protocol's.
        truncation: The truncation of the generated faces, or 1 for none.
    """

    every: CountOrZero = 0
    protocol: ProtocolName = "quick"
    features: FeatureNetwork = "fid"
    weights: str = ""
    count: Annotated[int, Range(0, 10**7)] = 0
    resolution: Annotated[int, Range(0, 512)] = 0
    truncation: Annotated[float, Range(0, 2)] = 1.0


@dataclass(frozen=True)
class ComputeConfig:
    """Performance settings, which change results only by rounding.

    Attributes:
        precision: The operand type of the wide matmuls.
        kernel: The implementation of the field's forward pass.
        chunk: The number of field samples evaluated at once per device, or 0 for the default.
        micro_batch: The number of images in a discriminator at once, or 0 for the default.
        memory_gb: The memory that a step may use per device, or 0 for all of it.
    """

    precision: Precision = "auto"
    kernel: Literal["auto", "hopper", "plain"] = "auto"
    chunk: CountOrZero = 0
    micro_batch: CountOrZero = 0
    memory_gb: Weight = 0.0


@dataclass(frozen=True)
class GanRunConfig:
    """The config of a generator's training run. Each group's class documents its fields.

    Attributes:
        task: Identifies this class in a config file.
        seed: The seed of the initial weights, the data order and all sampling.
    """

    task: Literal["generator"] = "generator"
    seed: CountOrZero = 0
    generator: GeneratorConfig = GeneratorConfig()
    camera: CameraConfig = CameraConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    recipe: RecipeConfig = RecipeConfig()
    stages: StagesConfig = StagesConfig()
    train: TrainConfig = TrainConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    compute: ComputeConfig = ComputeConfig()


@dataclass(frozen=True)
class ModelConfig:
    """The settings that a model file stores, to render the model as it was trained.

    Attributes:
        generator: The generator's architecture.
        camera: The camera and the pose distribution.
        resolution: The resolution of the last training stage.
        samples: The number of samples per ray in that stage.
        crop: The `data.crop` of training.
        background: The `data.background` of training.
        step: The number of training steps completed.
    """

    generator: GeneratorConfig = GeneratorConfig()
    camera: CameraConfig = CameraConfig()
    resolution: Resolution = 128
    samples: SampleCount = 48
    crop: Fraction = 0.8
    background: Literal["keep", "black"] = "keep"
    step: CountOrZero = 0


@dataclass(frozen=True)
class PoseConfig:
    """The image discriminator that a model file stores as a pose estimator.

    Attributes:
        widths: The `discriminator.widths` of training.
        resolution: The input resolution.
        fade: The blend weight of the newest resolution's layers.
    """

    widths: tuple[Width, ...] = DiscriminatorConfig.widths
    resolution: Resolution = 128
    fade: Annotated[float, Range(0, 1)] = 1.0


@dataclass(frozen=True)
class PyramidConfig:
    """The architecture of a feature pyramid on a ResNet backbone.

    Attributes:
        resolution: The input resolution.
        widths: The channel counts of the residual stages, at 1/4, 1/8, ... of the resolution.
        width: The channel count of the pyramid levels.
    """

    resolution: Annotated[int, Range(16, 1024)] = 128
    widths: tuple[Width, ...] = (64, 128, 256)
    width: Width = 64


@dataclass(frozen=True)
class ParserConfig(PyramidConfig):
    """The architecture of the face parser.

    Attributes:
        head_width: The channel count of the segmentation head.
    """

    head_width: Width = 32


@dataclass(frozen=True)
class EncodersConfig(PyramidConfig):
    """The architecture of the shape encoder and the texture encoder.

    Attributes:
        head_width: The width of the head that predicts the codes.
    """

    head_width: Width = 256
