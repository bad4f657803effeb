"""The learner: model descriptions, batching, objectives, and the backends that compute updates."""
