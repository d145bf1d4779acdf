"""Takes a model, a DaCe program or a training step to a build."""
