"""The learner on Megatron-Core: its schedule, optimizer, layers and weights."""
