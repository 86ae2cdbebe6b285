"""llama.cpp's RPC workers: their caches, and a main host that does not hold the model."""
