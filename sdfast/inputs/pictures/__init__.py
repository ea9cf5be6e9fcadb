"""Reading pictures: one to start from, its mask, an image prompt, and other ControlNets' maps."""
