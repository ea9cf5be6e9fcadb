"""Makes configs/kernels and configs/tiles: a census of shapes, a sweep of their plans, and a selection."""
