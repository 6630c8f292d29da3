"""A vLLM plug-in for MooncakeConnector on CPU, where torch refuses to name the current device."""

import torch


def register():
    torch.accelerator.current_device_index = lambda: 0
