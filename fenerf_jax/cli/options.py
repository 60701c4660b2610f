"""Options that several subcommands share, and the functions that interpret them.

Numeric options are plain `int` or `float` wherever the library validates them.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from fenerf_jax.config import choices
from fenerf_jax.errors import UserError

if TYPE_CHECKING:
    from fenerf_jax.face import Face
    from fenerf_jax.io.outputs import OutputGuard
    from fenerf_jax.model import Model
    from fenerf_jax.parsing.parser import Parser
    from fenerf_jax.visualization import DisplayOptions

type Subparsers = argparse._SubParsersAction[Any]
type ArgumentContainer = argparse._ActionsContainer  # A parser or an argument group.
type CommandHandler = Callable[[argparse.Namespace], None]

_MAX_PAIR_COUNT = 1_000_000  # File names have six digits.


def make_int_parser(low: int, high: float = math.inf) -> Callable[[str], int]:
    """Returns an argparse `type` for an integer with bounds that the library lacks."""
    expected = f"from {low} to {high}" if high < math.inf else f"of at least {low}"

    def parse_int(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"got {text}; expected an integer {expected}")
        return int(text)

    return parse_int


def parse_seed_or_path(text: str) -> int | Path:
    """Returns a seed if `text` is a number, and otherwise the path of a saved face."""
    return int(text) if text.isdecimal() else Path(text)


def get_values(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns the options `names` as keyword arguments."""
    return {name: getattr(args, name) for name in names}


def add_command(
    subparsers: Subparsers, name: str, description: str, handler: CommandHandler
) -> argparse.ArgumentParser:
    """Adds the subcommand `name`, which calls `handler`, and returns its parser."""
    parser = subparsers.add_parser(name, help=description, description=description)
    parser.set_defaults(handler=handler)
    return parser


def add_choice_option(
    parser: ArgumentContainer, flag: str, literal: Any, default: str | None, description: str
) -> None:
    """Adds an option whose choices are the values of the Literal type `literal`."""
    help_text = f"{description}; default: {default}" if default else description
    parser.add_argument(flag, choices=get_args(literal), default=default, help=help_text)


def add_model_argument(parser: argparse.ArgumentParser, has_compute_options: bool = True) -> None:
    """Adds MODEL, and by default the options that `load_model` reads with it."""
    parser.add_argument("model", metavar="MODEL", help="a run directory or a .safetensors file")
    if not has_compute_options:
        return
    help_text = "operand type of the wide matmuls; default: the run's, or the platform's"
    add_choice_option(parser, "--precision", choices.Precision, None, help_text)
    help_text = "field samples evaluated at once; lower it to save memory"
    parser.add_argument("--chunk", type=int, metavar="N", help=help_text)


def load_model(
    args: argparse.Namespace, use_all_cores: bool = False, saves_faces: bool = False
) -> "Model":
    """Configures JAX and returns MODEL, in the version that made the first saved face in `args`.

    Args:
        use_all_cores: Whether to split a CPU into several devices.
        saves_faces: Whether the command makes faces, for which a run's model must be kept.
    """
    from fenerf_jax import runtime
    from fenerf_jax.face import Face
    from fenerf_jax.model import load

    runtime.configure(() if use_all_cores else (1,))
    face = next(map(Face.load, _list_face_paths(args)), None)
    return load(
        args.model, face=face, archive=saves_faces, **get_values(args, "precision", "chunk")
    )


def _list_face_paths(args: argparse.Namespace) -> list[Path]:
    sources = (x for name in ("faces", "shape", "texture") for x in vars(args).get(name) or ())
    return [_get_face_path(source) for source in sources if isinstance(source, Path)]


def _get_face_path(path: Path) -> Path:
    """Returns the face file in a result directory, or `path` itself."""
    return path / "face.safetensors" if path.is_dir() else path


def load_optional_parser(args: argparse.Namespace) -> "Parser | None":
    """Returns the face parser that --parser names, or None without that option."""
    from fenerf_jax.parsing.parser import load_parser

    return load_parser(args.parser) if args.parser else None


def add_pair_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options of commands that write images/ and masks/."""
    add = parser.add_argument
    count_type = make_int_parser(1, _MAX_PAIR_COUNT)
    add("--count", type=count_type, required=True, metavar="N", help="number of faces")
    add_output_directory_option(parser)
    add("--seed", type=make_int_parser(0, 2**31), default=0, help="random seed; default: 0")


def add_label_order_option(parser: argparse.ArgumentParser) -> None:
    """Adds --label-order."""
    help_text = "class id convention of the masks; auto detects it from their geometry"
    add_choice_option(parser, "--label-order", choices.LabelOrderChoice, "auto", help_text)


def add_photo_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options of commands that invert photos."""
    add = parser.add_argument
    add("--parser", help="face parser for a photo without a mask; default: the model's, if any")
    add("--vgg", default="", metavar="FILE", help="VGG16 weights; default: download them")
    help_text = "use the LPIPS loss, which needs VGG16; default: unless the model holds a parser"
    add("--perceptual", action=argparse.BooleanOptionalAction, help=help_text)


def get_photo_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keyword arguments of `invert` that configure the perceptual loss."""
    return {"vgg": args.vgg, "perceptual": args.perceptual}


def add_truncation_option(parser: ArgumentContainer, default: float = 0.7) -> None:
    """Adds --truncation."""
    help_text = f"scales a sampled face's distance from the mean face; default: {default}"
    parser.add_argument("--truncation", type=float, default=default, metavar="T", help=help_text)


def add_face_options(parser: argparse.ArgumentParser, allow_multiple: bool = False) -> None:
    """Adds --truncation, and --seed and --face, which both extend `args.faces` in order."""
    add = (parser if allow_multiple else parser.add_mutually_exclusive_group()).add_argument
    nargs = "+" if allow_multiple else 1
    extend_faces: dict[str, Any] = {"dest": "faces", "action": "extend", "nargs": nargs}
    add("--seed", type=int, metavar="N", help="sample a face from this seed", **extend_faces)
    add("--face", type=Path, metavar="FACE", help="load a saved face", **extend_faces)
    add_truncation_option(parser)


def load_faces(
    model: "Model", sources: Sequence[int | Path] | None, truncation: float
) -> list["Face"]:
    """Returns a face for each seed or path in `sources`. `truncation` applies only to seeds."""
    if not sources:
        raise UserError("No face was given; expected --seed N or --face FACE.")
    return [
        model.sample(source, truncation) if isinstance(source, int) else _read_face(model, source)
        for source in sources
    ]


def load_face(model: "Model", args: argparse.Namespace) -> "Face":
    """Returns the single face that --seed or --face names."""
    if (face_count := len(args.faces or ())) > 1:
        raise UserError(f"Got {face_count} faces; expected one face. Give --seed or --face once.")
    return load_faces(model, args.faces, args.truncation)[0]


def _read_face(model: "Model", path: Path) -> "Face":
    """Returns the face in a file or a result directory, if it belongs to `model`."""
    from fenerf_jax.face import Face

    face = Face.load(_get_face_path(path))
    try:
        model.check_face(face)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return face


def add_resolution_options(parser: ArgumentContainer, default: str) -> None:
    """Adds --resolution and --samples. `default` describes the default resolution."""
    add = parser.add_argument
    help_text = f"image size in pixels; default: {default}"
    add("--resolution", type=int, metavar="R", help=help_text)
    add("--samples", type=int, metavar="S", help="samples per ray")


def add_display_options(parser: argparse.ArgumentParser, default_layers: Sequence[str]) -> None:
    """Adds the options that `get_display_options` reads."""
    add_resolution_options(parser, "that of a face's photo, or as in training and at least 128")
    add = parser.add_argument
    layers = get_args(choices.DisplayLayer)
    help_text = f"outputs to show; default: {' '.join(default_layers)}"
    add("--show", nargs="+", choices=layers, default=default_layers, help=help_text)
    add("--exact", action="store_true", help="evaluate all samples, including occluded ones")
    add("--lock-view", action="store_true", help="use the frontal view direction for all colors")
    add("--background", metavar="COLOR", help="background color: a name, '#rrggbb' or transparent")
    add_detail_option(parser)
    help_text = "how background pixels are identified; default: label"
    add_choice_option(parser, "--background-by", choices.BackgroundCriterion, None, help_text)
    help_text = "opacity below which a pixel is background; default: 0.9"
    add("--threshold", type=float, metavar="T", help=help_text)


def add_detail_option(parser: argparse.ArgumentParser) -> None:
    """Adds --no-detail."""
    help_text = "use the field alone, without the photo's own pixels"
    parser.add_argument("--no-detail", dest="detail", action="store_false", help=help_text)


def add_relative_option(parser: argparse.ArgumentParser) -> None:
    """Adds --relative."""
    help_text = "measure angles from the face's pose, which is its photo's, instead of the front"
    parser.add_argument("--relative", action="store_true", help=help_text)


def get_display_options(args: argparse.Namespace) -> "DisplayOptions":
    """Returns the display options. The background is replaced if any option refers to it."""
    from fenerf_jax.visualization import BackgroundOptions, DisplayOptions

    criterion = args.background_by or ("opacity" if args.threshold is not None else None)
    values = {"color": args.background, "by": criterion, "threshold": args.threshold}
    given: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    return DisplayOptions(
        layers=args.show,
        background=BackgroundOptions(**given) if given else None,
        **get_values(args, "resolution", "samples", "lock_view", "exact", "detail"),
    )


def add_output_directory_option(parser: argparse.ArgumentParser) -> None:
    """Adds --out DIR."""
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="output directory")


def add_output_file_option(parser: argparse.ArgumentParser, suffixes: Sequence[str]) -> None:
    """Adds --out FILE, which must end in one of `suffixes`, and --force."""
    expected = f"a file that ends in {', '.join(suffixes)}"

    def parse_path(text: str) -> Path:
        path = Path(text)
        if path.suffix.lower() not in suffixes or path.is_dir():
            raise argparse.ArgumentTypeError(f"got {text}; expected {expected}")
        return path

    parser.add_argument("--out", type=parse_path, required=True, metavar="FILE", help=expected)
    add_force_option(parser)


def add_force_option(parser: argparse.ArgumentParser) -> None:
    """Adds --force, which `make_output_guard` reads."""
    help_text = "replace existing files that fenerf did not write, or that were changed since"
    parser.add_argument("--force", action="store_true", help=help_text)


def is_safetensors(path: Path) -> bool:
    """Returns whether `path` has the suffix of model files and face files."""
    return path.suffix.lower() == ".safetensors"


def make_output_guard(
    args: argparse.Namespace, *inputs: Any, subject: Any = None, settings: Any = None
) -> "OutputGuard":
    """Returns a guard that protects `inputs`, and the models, weights and faces in `args`.

    Args:
        inputs: Paths. Any that is None is ignored.
        subject: As in `OutputGuard`.
        settings: As in `OutputGuard`.
    """
    from fenerf_jax.io.outputs import OutputGuard
    from fenerf_jax.io.paths import resolve_path
    from fenerf_jax.io.tensors import MODEL_FILENAME

    paths = [*_list_face_paths(args), *filter(None, inputs)]
    for name in filter(vars(args).get, ("model", "parser", "vgg")):
        path = resolve_path(vars(args)[name])
        run_files = (path / x for x in (MODEL_FILENAME, "config.json", "metrics.jsonl"))
        paths += run_files if path.is_dir() else [path]
    return OutputGuard(paths, vars(args).get("force", False), subject, settings)
