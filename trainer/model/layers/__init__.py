"""One `LayerSpec` for each kind of layer: its tensors, costs and limits. None loads torch."""
