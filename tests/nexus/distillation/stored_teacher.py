"""The teacher behind the logit caches in data/, which the first release wrote."""

import torch
from torch import nn

from nexus.training import Teacher

TOKENS = torch.arange(12).view(4, 3) % 7
LOGITS = torch.arange(49.0).view(7, 7) % 11 / 4  # exact in fp16, and distinct within a row


def create_teacher():
    return Teacher(nn.Embedding.from_pretrained(LOGITS.clone()))
