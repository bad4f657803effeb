"""Getting new weights to the engines, and bounding how stale their samples may be."""
