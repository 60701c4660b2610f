"""Runs `fenerf train`, as in: python run_train.py --config configs/demo.py"""

import sys

from fenerf_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
