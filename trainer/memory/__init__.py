"""Estimates of the GPU memory that the Megatron learner needs. They load no torch."""
