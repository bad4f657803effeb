"""Launchers place and watch processes. Roles are the same code under each."""
