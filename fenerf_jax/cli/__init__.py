"""The `fenerf` command. Subcommands import JAX only when they run, so that `--help` is fast."""
