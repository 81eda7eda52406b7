"""The node pack for ComfyUI's `custom_nodes` folder and for its registry."""

from fxvae.frameworks.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
