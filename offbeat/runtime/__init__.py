"""Processes, RPC, HTTP serving and safe file writes. Nothing here knows of RL."""
