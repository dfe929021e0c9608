"""Direct implementations of Sophia, SOAP and Muon from their papers, one tensor at a time."""

import torch


class Oracle(torch.optim.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, options)
        self.steps = 0

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        options = {name: group[name] for name in self.defaults}
        for param in group["params"]:
            self.update(param, param.grad, self.state[param], **options)
        self.steps += 1


class SophiaOracle(Oracle):
    @property
    def hessian_due(self):
        return self.steps % 10 == 0

    def update_hessian(self, tokens):
        self.tokens, beta2 = tokens, self.defaults["betas"][1]
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state["h"] = beta2 * state.get("h", 0) + (1 - beta2) * param.grad**2

    def update(self, w, g, state, lr, betas, rho, weight_decay):
        m = state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
        ratio = (m.abs() / (rho * self.tokens * state["h"] + 1e-15)).clamp(max=1)
        w.copy_(w * (1 - lr * weight_decay) - lr * m.sign() * ratio)


class MuonOracle(Oracle):
    def update(self, w, g, state, lr, weight_decay, nesterov=True, adjust_lr_fn="original"):
        m = state["m"] = 0.95 * state.get("m", 0) + 0.05 * g
        x = (0.05 * g + 0.95 * m if nesterov else m).flatten(1)
        rows, columns = x.shape
        x = newton_schulz_by_svd(x)
        scale = {
            "original": max(1, rows / columns) ** 0.5,
            "match_rms_adamw": 0.2 * max(rows, columns) ** 0.5,
        }[adjust_lr_fn]
        w.copy_(w * (1 - lr * weight_decay) - lr * scale * x.view(w.shape))


def newton_schulz_by_svd(matrix, steps=5):
    u, s, vh = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(steps):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vh


def multiply_along_axes(tensor, matrices):
    for axis, matrix in matrices.items():
        tensor = torch.tensordot(tensor, matrix, ([axis], [0])).movedim(-1, axis)
    return tensor


class SOAPOracle(Oracle):
    """Keeps the momentum in the weight's coordinates, and rotates it in every step."""

    def update(self, w, g, state, lr, betas, weight_decay, precondition_frequency, max_precond_dim):
        (beta1, beta2), t = betas, self.steps
        bases, factors = state.setdefault("bases", {}), state.setdefault("factors", {})
        if t > 0:
            m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
            v = state["v"] = (
                beta2 * state.get("v", 0) + (1 - beta2) * multiply_along_axes(g, bases) ** 2
            )
            rotated = multiply_along_axes(m, bases) / (v.sqrt() + 1e-8)
            update = multiply_along_axes(rotated, {axis: q.T for axis, q in bases.items()})
            w.sub_(lr * (1 - beta2**t) ** 0.5 / (1 - beta1**t) * update)
            w.mul_(1 - lr * weight_decay)
        for axis in range(w.ndim) if w.ndim > 1 else ():
            if w.shape[axis] > max_precond_dim:
                continue
            others = [other for other in range(w.ndim) if other != axis]
            gram = torch.tensordot(g, g, (others, others))
            factor = factors[axis] = beta2 * factors.get(axis, 0) + (1 - beta2) * gram
            if t == 0:
                bases[axis] = torch.linalg.eigh(factor).eigenvectors.flip(1)
            elif t % precondition_frequency == 0:
                order = (bases[axis].T @ factor @ bases[axis]).diag().argsort(descending=True)
                state["v"] = state["v"].index_select(axis, order)
                bases[axis] = torch.linalg.qr(factor @ bases[axis][:, order]).Q
