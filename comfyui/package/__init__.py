"""sdfast's nodes, as ComfyUI loads them from its custom_nodes folder."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # for the sdfast beside this file

from sdfast.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
from sdfast.comfyui.switch import apply_switch

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

apply_switch()
