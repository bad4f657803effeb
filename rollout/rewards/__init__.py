"""Rewards, and the processes that run them."""
