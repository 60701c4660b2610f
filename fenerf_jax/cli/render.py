"""`fenerf sample`, `render`, `video`, `mix` and `mesh`."""

import argparse
from typing import get_args

from fenerf_jax.cli import options
from fenerf_jax.config import choices
from fenerf_jax.errors import UserError

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def register_commands(subparsers: options.Subparsers) -> None:
    """Adds `sample`, `render`, `video`, `mix` and `mesh`."""
    _register_sample(subparsers)
    _register_render(subparsers)
    _register_video(subparsers)
    _register_mix(subparsers)
    _register_mesh(subparsers)


def _register_sample(subparsers: options.Subparsers) -> None:
    description = "write untruncated faces at training poses, from seeds SEED, SEED + 1, ..."
    parser = options.add_command(subparsers, "sample", description, run_sample)
    options.add_model_argument(parser)
    options.add_pair_options(parser)
    options.add_resolution_options(parser, "as in training")
    options.add_detail_option(parser)


def run_sample(args: argparse.Namespace) -> None:
    """Writes generated faces as images/ and masks/."""
    from fenerf_jax.io.pairs import write_numbered_pairs
    from fenerf_jax.visualization import to_uint8

    model = options.load_model(args)
    model.get_view_options(args.resolution, args.samples)  # Validates them before --out is created.
    faces = (model.sample(seed) for seed in range(args.seed, args.seed + args.count))
    views = (model.render(face, resolution=args.resolution, samples=args.samples) for face in faces)
    pairs = ((to_uint8(view.rgb), view.labels) for view in views)
    guard = options.make_output_guard(args, subject=(model.fingerprint, args.seed))
    write_numbered_pairs(args.out, pairs, args.count, guard)


def _register_render(subparsers: options.Subparsers) -> None:
    description = "write a grid of views of a face"
    parser = options.add_command(subparsers, "render", description, run_render)
    options.add_model_argument(parser)
    options.add_face_options(parser)
    options.add_output_file_option(parser, _IMAGE_SUFFIXES)
    add = parser.add_argument
    add("--yaw", type=float, nargs="+", help="yaws in radians; default: five from left to right")
    add("--pitch", type=float, default=0.0, help="pitch in radians; default: 0")
    options.add_relative_option(parser)
    options.add_display_options(parser, ("image", "labels", "depth", "normals"))


def run_render(args: argparse.Namespace) -> None:
    """Writes an image grid with a tile for each yaw and layer."""
    from fenerf_jax import visualization
    from fenerf_jax.editing.mask_views import get_display_view
    from fenerf_jax.io.images import encode_image

    guard = options.make_output_guard(args)
    guard.check(args.out)
    display_options = options.get_display_options(args)
    model = options.load_model(args)
    face = options.load_face(model, args)
    yaws = args.yaw or visualization.get_preview_yaws(model, 5)
    yaws, pitch = (
        [x + args.relative * face.yaw for x in yaws],
        args.pitch + args.relative * face.pitch,
    )
    grid = visualization.render_view_grid(model, face, display_options, yaws, pitch)
    is_single_tile = len(yaws) == len(display_options.layers) == 1
    view = get_display_view(model, yaws[0], pitch, display_options.for_face(face))
    tags = view.encode_tags() if is_single_tile else None
    guard.write(args.out, encode_image(args.out, grid, cropped=is_single_tile, tags=tags))


def _register_video(subparsers: options.Subparsers) -> None:
    description = "write a video of a camera path, or of an interpolation between faces"
    parser = options.add_command(subparsers, "video", description, run_video)
    options.add_model_argument(parser)
    options.add_face_options(parser, allow_multiple=True)
    options.add_output_file_option(parser, (".mp4", ".gif", ".webp"))
    help_text = "camera path; default: orbit for one face, and front for several"
    options.add_choice_option(parser, "--path", choices.CameraPathName, None, help_text)
    options.add_choice_option(parser, "--morph", choices.LatentPart, "both", "codes to interpolate")
    add = parser.add_argument
    add("--frames", type=int, metavar="N", help="number of frames; default: 60 per face")
    add("--fps", type=int, default=30, help="frames per second; default: %(default)s")
    options.add_relative_option(parser)
    options.add_display_options(parser, ("image", "labels"))


def run_video(args: argparse.Namespace) -> None:
    """Writes a video of one or more faces."""
    from fenerf_jax.exporters.video import write_video

    options.make_output_guard(args).check(args.out)
    display_options = options.get_display_options(args)
    model = options.load_model(args)
    faces = options.load_faces(model, args.faces, args.truncation)
    settings = options.get_values(args, "path", "frames", "fps", "force", "relative")
    write_video(model, faces, args.out, part=args.morph, look=display_options, **settings)


def _register_mix(subparsers: options.Subparsers) -> None:
    description = "combine one face's shape with another's texture"
    parser = options.add_command(subparsers, "mix", description, run_mix)
    options.add_model_argument(parser)
    for part, metavar in (("shape", "A"), ("texture", "B")):
        parser.add_argument(
            f"--{part}",
            type=options.parse_seed_or_path,
            nargs="+",
            required=True,
            metavar=metavar,
            help=f"seeds or FACE files that provide the {part}",
        )
    options.add_truncation_option(parser)
    options.add_output_file_option(parser, (*_IMAGE_SUFFIXES, ".safetensors"))
    for angle in ("yaw", "pitch"):
        help_text = f"{angle} of the renders in radians; default: 0"
        parser.add_argument(f"--{angle}", type=float, default=0.0, help=help_text)
    options.add_display_options(parser, ("image",))


def run_mix(args: argparse.Namespace) -> None:
    """Writes an image grid of all combinations, or a single combination as a face file."""
    from fenerf_jax.io.images import encode_image
    from fenerf_jax.visualization import render_mixing_grid

    guard = options.make_output_guard(args, subject=(args.shape, args.texture))
    guard.check(args.out)
    display_options = options.get_display_options(args)
    model = options.load_model(args, saves_faces=options.is_safetensors(args.out))
    shapes = options.load_faces(model, args.shape, args.truncation)
    textures = options.load_faces(model, args.texture, args.truncation)
    if not options.is_safetensors(args.out):
        grid = render_mixing_grid(model, shapes, textures, display_options, args.yaw, args.pitch)
        guard.write(args.out, encode_image(args.out, grid))
    elif len(shapes) == len(textures) == 1:
        guard.write(args.out, shapes[0].with_texture(textures[0]).encode())
    else:
        raise UserError(
            f"--shape and --texture have {len(shapes)} and {len(textures)} values; "
            f"expected one each, because {args.out} holds one face."
        )


def _register_mesh(subparsers: options.Subparsers) -> None:
    description = "write a face's surface as a colored mesh"
    parser = options.add_command(subparsers, "mesh", description, run_mesh)
    options.add_model_argument(parser)
    options.add_face_options(parser)
    options.add_output_file_option(parser, (".ply", ".obj", ".glb"))
    add = parser.add_argument
    add("--resolution", type=int, default=128, help="voxels per axis; default: %(default)s")
    help_text = "source of the vertex colors; default: %(default)s"
    sources = get_args(choices.MeshColors)
    add("--colors", "--colours", choices=sources, default="texture", help=help_text)
    add("--exact", action="store_true", help="evaluate every voxel, even far from the surface")
    options.add_detail_option(parser)


def run_mesh(args: argparse.Namespace) -> None:
    """Extracts a face's surface and writes it as a mesh."""
    from fenerf_jax.exporters import mesh

    guard = options.make_output_guard(args)
    guard.check(args.out)
    model = options.load_model(args)
    face = options.load_face(model, args)
    textured = args.out.suffix.lower() == ".glb"
    surface = mesh.mesh(
        model, face, args.resolution, args.colors, args.exact, args.detail, textured
    )
    mesh.write_mesh(args.out, surface, guard)
