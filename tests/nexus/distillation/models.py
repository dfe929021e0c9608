import torch
from torch import nn

from nexus.training import Recipe, apply_recipe
from nexus.training.distillation import Distillation
from nexus_bench.workloads.decoder import Decoder

CLASSES = 24


def create_decoder(seed, width=8):
    torch.manual_seed(seed)
    return Decoder(layers=1, width=width, heads=2, vocab_size=CLASSES, tied=False)


def create_teacher_model(seed=1):
    model = create_decoder(seed, width=16)
    nn.init.normal_(model.head.weight, std=0.7)
    return model


def create_batches(count=3, rows=4, length=5, seed=0):
    tokens = torch.randint(CLASSES, (count, rows, length + 1), generator=torch.manual_seed(seed))
    return [(batch[:, :-1], batch[:, 1:].clone()) for batch in tokens]


def create_student_step(teacher, loss=None, device=None, **recipe):
    """SGD, because Adam would hide a gradient of the wrong scale."""
    distillation = Distillation(create_decoder(0), teacher, loss)
    recipe.setdefault("optimizer", lambda model: torch.optim.SGD(model.parameters(), lr=0.05))
    return apply_recipe(distillation.model, Recipe(**recipe), device, distillation.objective)
