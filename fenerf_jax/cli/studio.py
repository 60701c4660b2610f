"""`fenerf studio`."""

import argparse
from pathlib import Path

from fenerf_jax.cli import options


def register_commands(subparsers: options.Subparsers) -> None:
    """Adds `studio`."""
    description = "edit portraits in a browser, with sliders, colors and a brush"
    parser = options.add_command(subparsers, "studio", description, run_studio)
    options.add_model_argument(parser)
    add = parser.add_argument
    help_text = "port to listen on; default: %(default)s"
    add(
        "--port", type=options.make_int_parser(0, 65_535), default=8470, metavar="P", help=help_text
    )
    help_text = (
        "address to listen on; a non-loopback address requires a token; default: %(default)s"
    )
    add("--host", default="127.0.0.1", help=help_text)
    add("--no-browser", action="store_true", help="print the URL without opening a browser")
    help_text = "image and mask size in pixels; default: a photo's own, else as in training"
    add("--resolution", type=options.make_int_parser(16, 1024), metavar="R", help=help_text)
    options.add_photo_options(parser)


def run_studio(args: argparse.Namespace) -> None:
    """Serves the studio until interrupted."""
    from fenerf_jax.studio import server
    from fenerf_jax.studio.service import StudioService

    model = options.load_model(args, saves_faces=True)
    face_parser = options.load_optional_parser(args)
    name, photo_settings = Path(args.model).name, options.get_photo_settings(args)
    service = StudioService(model, name, args.resolution, face_parser, **photo_settings)
    with server.create_listener(args.host, args.port) as listener:
        server.run_server(service, listener, open_browser=not args.no_browser)
