"""`fenerf evaluate`."""

import argparse
import json

from fenerf_jax.cli import options
from fenerf_jax.config import choices
from fenerf_jax.config.schema import EvaluationConfig
from fenerf_jax.utils.console import print_message


def register_commands(subparsers: options.Subparsers) -> None:
    """Adds `evaluate`."""
    description = "compute a model's quality metrics against real faces"
    parser = options.add_command(subparsers, "evaluate", description, run_evaluate)
    options.add_model_argument(parser)
    parse_count = options.make_int_parser(2)  # A covariance needs two samples.
    reference = parser.add_mutually_exclusive_group(required=True)
    reference.add_argument("--data", metavar="PATH", help="a dataset of photos with masks")
    help_text = "compare against N synthetic heads instead, which adds depth metrics"
    reference.add_argument("--synthetic", type=parse_count, metavar="N", help=help_text)

    add, defaults = parser.add_argument, EvaluationConfig()
    help_text = (
        "quick: 2,048 generated faces against 8,000 real; released: the same at 128 px through "
        "JPEG; full: 50,000 against all"
    )
    options.add_choice_option(
        parser, "--protocol", choices.ProtocolName, defaults.protocol, help_text
    )
    help_text = "feature network; only fid gives FID and KID"
    options.add_choice_option(
        parser, "--features", choices.FeatureNetwork, defaults.features, help_text
    )
    add("--weights", default="", metavar="FILE", help="its weights; default: download them")
    help_text = "number of generated faces; default: the protocol's"
    add("--count", type=parse_count, default=defaults.count, metavar="N", help=help_text)
    help_text = "image size in pixels; default: as in training"
    add("--resolution", type=options.make_int_parser(4), default=0, metavar="R", help=help_text)
    options.add_truncation_option(parser, defaults.truncation)
    add("--parser", help="face parser; adds the agreement of its masks with the rendered masks")
    help_text = "framing of the real photos"
    options.add_choice_option(parser, "--framing", choices.DatasetFraming, "auto", help_text)
    options.add_label_order_option(parser)
    add("--json", action="store_true", help="print the report as JSON")


def run_evaluate(args: argparse.Namespace) -> None:
    """Evaluates MODEL and prints the report."""
    from fenerf_jax.evaluation import evaluator

    model = options.load_model(args, use_all_cores=True)
    report = evaluator.evaluate(
        model,
        args.data if args.synthetic is None else args.synthetic,
        parser=options.load_optional_parser(args),
        **options.get_values(args, "label_order", "framing", "protocol", "features", "weights"),
        **options.get_values(args, "count", "resolution", "truncation"),
    )
    print_message(json.dumps(report, indent=2) if args.json else evaluator.format_report(report))
