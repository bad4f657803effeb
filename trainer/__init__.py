"""The Megatron learner: model families, batching and objectives."""
