"""Training and sampling on a Tinker service."""
