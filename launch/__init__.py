"""The step loop, the run folder and the launchers."""
