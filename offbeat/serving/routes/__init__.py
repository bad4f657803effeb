"""The HTTP routes of the Tinker API. docs/tinker.md lists them."""
