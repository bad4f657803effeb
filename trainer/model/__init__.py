"""What a model is: its architecture, layers and Hugging Face files. It needs no Megatron."""
