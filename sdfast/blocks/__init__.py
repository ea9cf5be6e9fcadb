"""Fused, channels-last forwards for diffusers' networks, and the swap that installs them."""
