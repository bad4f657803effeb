"""Where a run's processes go: this machine, torchrun's ranks, or a Ray cluster."""
