"""The choice of which task to sample next."""
