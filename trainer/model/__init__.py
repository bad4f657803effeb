"""Hugging Face checkpoints as Megatron models."""
