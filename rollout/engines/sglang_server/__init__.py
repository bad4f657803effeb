"""The launcher and the CPU installer for real SGLang."""
