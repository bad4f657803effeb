"""Which role gets which device, and whether it fits there. Nothing here does I/O."""
