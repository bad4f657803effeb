"""What a run keeps on disk: its folder, lock, checkpoints and models."""
