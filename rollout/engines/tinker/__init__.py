"""An engine that samples on a Tinker service."""
