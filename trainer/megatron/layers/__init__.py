"""The layers of a Megatron model that can attend over a tree of shared prefixes."""
