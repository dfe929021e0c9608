"""Shrinks the chunks of the fused head, so that small tests have several."""

from dataclasses import replace

import torch

from nexus.training._utils.device_profile import get_device_profile, override_device_profile


def limit_chunks(numel, device="cpu"):
    device = torch.device(device)
    profile = replace(get_device_profile(device), head_chunk_numel=numel, logit_chunk_numel=numel)
    return override_device_profile(device, profile)
