"""A small server for SGLang's protocol on a transformers model, for a CPU or one GPU."""
