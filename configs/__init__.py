"""The typed schema, its Hydra groups and recipes, and the rules between keys."""
