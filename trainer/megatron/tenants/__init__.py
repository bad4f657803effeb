"""The learner of `offbeat serve`: one frozen model, and a LoRA adapter for each client (tenant)."""
