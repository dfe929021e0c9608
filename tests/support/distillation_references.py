"""The formulas in plain torch, differentiated by autograd."""

import torch
import torch.nn.functional as F


def create_logits(*shape, seed=0, dtype=torch.float64, scale=3):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator, dtype=torch.float64) * scale).to(dtype)


def compute_reference_loss(
    student, teacher, temperature=2.0, targets=None, hard_weight=0.0, top_k=None
):
    student, teacher = student.flatten(0, -2), teacher.flatten(0, -2)
    if targets is not None:
        is_scored = targets.flatten() != -100
        student, teacher, targets = (
            student[is_scored],
            teacher[is_scored],
            targets.flatten()[is_scored],
        )
    log_q, log_p = ((x / temperature).log_softmax(-1) for x in (student, teacher))
    if top_k:
        order = teacher.argsort(-1, descending=True)
        log_q, log_p = (_merge_tail_classes(x.gather(-1, order), top_k) for x in (log_q, log_p))
    soft = F.kl_div(log_q, log_p, reduction="batchmean", log_target=True) * temperature**2
    if not hard_weight:
        return soft
    return (1 - hard_weight) * soft + hard_weight * F.cross_entropy(student, targets)


def _merge_tail_classes(sorted_logs, k):
    return torch.cat((sorted_logs[:, :k], sorted_logs[:, k:].logsumexp(-1, keepdim=True)), -1)


def compute_loss_and_gradient(loss, student, *arguments, **options):
    student = student.detach().requires_grad_()
    value = loss(student, *arguments, **options)
    value.backward()
    return value.detach(), student.grad
