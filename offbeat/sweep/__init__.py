"""`offbeat train -m`: many runs, chosen by a Hydra sweeper and started by a Hydra launcher."""
