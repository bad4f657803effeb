"""What a model is: its architecture, its layers and its Hugging Face files. It needs no Megatron."""
