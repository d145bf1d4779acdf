"""Training: the step's build, its state on the ranks, optimizers and checkpoints."""
