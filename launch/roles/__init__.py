"""The main module of each process that a launcher starts."""
