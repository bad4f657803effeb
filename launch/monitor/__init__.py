"""Watch a run: diagnose it, say what it does now, and feed its metrics to other tools."""
