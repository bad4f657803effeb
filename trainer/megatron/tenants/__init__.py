"""One frozen model on the learner's ranks, and the LoRA adapters of several clients."""
