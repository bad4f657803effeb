"""Training backends whose models live at a service."""
