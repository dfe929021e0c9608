"""Small models with sizes that no world size divides, and a training loop for comparisons."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

from nexus.training import TrainingStep

VOCAB_SIZE, WIDTH, BATCH_SIZE = 37, 18, 24


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 47)
        self.gate = nn.Linear(WIDTH, 1)  # fewer rows than ranks
        self.down = nn.Linear(47, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x)))) * self.gate(x).sigmoid()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.unused = nn.Linear(3, 5)
        self.head = nn.Linear(WIDTH, VOCAB_SIZE, bias=False)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.tensor(0.2))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.gain


def build_seeded(build=Model, seed=0):
    torch.manual_seed(seed)
    return build()


def make_batch(step):
    """Return tokens whose target is the next integer, with a random 30% of targets ignored."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(VOCAB_SIZE, (BATCH_SIZE, 5), generator=generator)
    ignored = torch.rand(tokens.shape, generator=generator) < 0.3
    return tokens, ((tokens + 1) % VOCAB_SIZE).masked_fill(ignored, -100)


def get_local_batches(step, accumulation=1):
    chunks = (tensor.chunk(dist.get_world_size() * accumulation) for tensor in make_batch(step))
    microbatches = list(zip(*chunks, strict=True))
    return microbatches[dist.get_rank() * accumulation :][:accumulation]


def gather_full_tensor(tensor):
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return torch.atleast_1d(tensor.detach()).clone()


def gather_weights(model):
    return {name: gather_full_tensor(value) for name, value in model.state_dict().items()}


def gather_gradients(model):
    return {
        name: gather_full_tensor(p.grad)
        for name, p in model.named_parameters()
        if p.grad is not None
    }


def train_model(
    model, optimizer, steps=2, *, single_process=False, accumulation=2, start=0, **options
):
    """Return the loss, the gradient norm and the clipped gradients of each step."""
    step = TrainingStep(model, optimizer, max_grad_norm=0.5, **options)
    step_gradients, history = [], []
    with optimizer.register_step_pre_hook(
        lambda *_: step_gradients.append(gather_gradients(model))
    ):
        for index in range(start, start + steps):
            batches = (
                [make_batch(index)] if single_process else get_local_batches(index, accumulation)
            )
            loss, norm, _ = step(*batches)
            if not single_process:
                dist.all_reduce(loss := loss / dist.get_world_size())
            history.append({"loss": loss, "norm": norm, "gradients": step_gradients[-1]})
    return history


def build_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def compute_max_relative_error(actual, expected):
    """Return the largest relative error between two dictionaries of tensors."""
    assert actual.keys() == expected.keys()
    errors = [(actual[name] - t).norm() / t.norm() for name, t in expected.items() if t.any()]
    return torch.stack(errors).max().item()


def is_equal_on_all_ranks(values):
    all_values = [None] * dist.get_world_size()
    dist.all_gather_object(all_values, values)
    return all(torch.equal(other[name], values[name]) for other in all_values for name in values)
