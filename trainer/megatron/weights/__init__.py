"""Loading, saving and exporting a Megatron model's weights."""
