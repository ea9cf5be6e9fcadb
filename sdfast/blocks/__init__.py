"""diffusers' networks as packed layers: fused, channels-last, and made of a backend's operations."""
