"""Two typical models that were not written for the suite, and a dataset for the second."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class TransformerModel(nn.Module):
    def __init__(self, vocab_size, seq_len, width=32):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.position = nn.Parameter(torch.zeros(1, seq_len, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.decoder = nn.Linear(width, vocab_size)

    def forward(self, tokens):
        length = tokens.size(1)
        x = self.embedding(tokens) * math.sqrt(self.embedding.embedding_dim)
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        return self.decoder(self.encoder(x + self.position[:, :length], mask=mask, is_causal=True))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 3)
        self.norm = nn.BatchNorm2d(6)
        self.conv2 = nn.Conv2d(6, 10, 3)
        self.fc1 = nn.Linear(90, 40)
        self.fc2 = nn.Linear(40, 4)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.conv1(x))), 2)
        x = F.relu(self.conv2(x))
        return self.fc2(F.relu(self.fc1(x.view(x.size(0), -1))))


def build_quadrant_dataset(split):
    """Return noisy images whose label is the index of the brightest quadrant."""
    labels = torch.arange(256 if split == "train" else 16) % 4
    bright = F.one_hot(labels).view(-1, 1, 2, 2).float()
    images = F.interpolate(bright, scale_factor=6) + 0.3 * torch.randn(len(labels), 1, 12, 12)
    return torch.utils.data.TensorDataset(images, labels)
