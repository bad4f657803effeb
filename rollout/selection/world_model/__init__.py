"""The world model: it predicts what an action leads to, before anyone pays to find out."""
