"""Watch a run: print its progress, time it, diagnose it, and export its metrics."""
