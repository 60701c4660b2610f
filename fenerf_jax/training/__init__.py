"""Training. `trainer.train` is the entry point, and the modules read from there down.

trainer             Restores or initializes the state, prepares the data, starts the loop.
  train_loop        Runs the steps, and logs, evaluates and checkpoints when due.
    stopping        Signals and the time limit, agreed among hosts.
    progress        The progress bar.
    compilation     Compiles each stage's step and checks its memory.
    run_directory   Everything a run writes: run_config, checkpoints, metric_writer, locks.
      tasks         What is trained: the GAN, the encoders or the parser.
        train_state The state, with optimizers, packing, sharding and divergence below it.
"""
