"""The nodes for ComfyUI. Nothing else in sdfast imports ComfyUI."""
