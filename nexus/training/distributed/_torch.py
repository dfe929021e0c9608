"""The private torch APIs that only the distributed package needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor


def register_fsdp_pre_reduce_hook(
    unit: Any, fill_gradients: Callable[[list[Tensor], list[Tensor]], None]
) -> None:
    """Call `fill_gradients(sharded, unsharded)` before a unit reduces incomplete gradients.

    The two lists hold the sharded and the unsharded form of each trainable parameter of the FSDP2
    `unit` that has no gradient.
    """
    state = unit._get_fsdp_state()

    def complete_and_reduce(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
        gathered = [p for p in group.fsdp_params if hasattr(p, "_unsharded_param")]
        trainable = [p for p in gathered if p._unsharded_param.requires_grad and group.reduce_grads]
        unaccumulated = [p for p in trainable if p.unsharded_accumulated_grad is None]
        missing = [p for p in unaccumulated if p._unsharded_param.grad is None]
        if 0 < len(missing) < len(trainable):
            fill_gradients(
                [p.sharded_param for p in missing], [p._unsharded_param for p in missing]
            )
        if len(unaccumulated) < len(trainable):
            for param in unaccumulated:  # all gradients of a reduction need one dtype
                param.to_accumulated_grad_if_needed()
        post_backward(*args)

    # torch 2.11 has a single parameter group per unit.
    has_group_list = hasattr(state, "_fsdp_param_groups")
    for group in filter(
        None, state._fsdp_param_groups if has_group_list else [state._fsdp_param_group]
    ):
        group.post_backward = partial(complete_and_reduce, group, group.post_backward)


@contextmanager
def defer_gradient_hooks(param: Tensor) -> Iterator[None]:
    """Run the post-accumulate hooks of `param` on exit, if it then has a gradient."""
    hooks = param._post_accumulate_grad_hooks or {}
    deferred = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(deferred)
    for hook in deferred.values() if param.grad is not None else ():
        hook(param)


def all_gather_flat(output: Tensor, local_tensor: Tensor, group: Any) -> None:
    """Call `all_gather_into_tensor`, which torch 2.14 has renamed and deprecated."""
    dist = torch.distributed
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(output, local_tensor, group)


def run_attention_forward(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return fused attention's output and per-query log-sum-exp, which the public API omits."""
    aten = torch.ops.aten
    if query.is_cpu:
        results = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, scale=scale
        )
    elif _supports_flash_attention(query):
        results = aten._scaled_dot_product_flash_attention(
            query, key, value, 0.0, is_causal, scale=scale
        )
    else:
        results = aten._scaled_dot_product_efficient_attention(
            query, *_repeat_kv_heads(query, key, value), None, True, 0.0, is_causal, scale=scale
        )
    return results[0], results[1][..., : query.shape[2]]


def run_attention_backward(
    grad: Tensor,
    inputs: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    is_causal: bool,
    scale: float | None,
) -> Sequence[Tensor]:
    """Return the gradients of query, key and value. `out` and `lse` may cover more keys."""
    aten, (query, key, value), length = torch.ops.aten, inputs, inputs[0].shape[2]
    if query.is_cpu:
        return list(
            aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad, *inputs, out, lse, 0.0, is_causal, scale=scale
            )
        )
    # Without dropout, neither kernel reads its random state.
    if _supports_flash_attention(query):
        rng_state = [query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
        lengths = None, None, length, key.shape[2]
        return list(
            aten._scaled_dot_product_flash_attention_backward(
                grad,
                *inputs,
                out,
                lse.contiguous(),
                *lengths,
                0.0,
                is_causal,
                *rng_state,
                scale=scale,
            )
        )
    rng_state = [torch.empty((), dtype=torch.long)] * 2
    # This kernel requires the memory layouts that its forward pass produces.
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    lse = torch.nn.functional.pad(lse, (0, 0 if torch.version.hip else -length % 32)).contiguous()
    arguments = query, *_repeat_kv_heads(query, key, value), None, out, lse, *rng_state
    grad_query, *kv_tensors, _ = aten._scaled_dot_product_efficient_attention_backward(
        grad, *arguments, 0.0, [True, True, True, False], is_causal, scale=scale
    )
    return [grad_query, *(tensor.unflatten(1, (key.shape[1], -1)).sum(2) for tensor in kv_tensors)]


def _supports_flash_attention(query: Tensor) -> bool:
    is_supported = query.dtype.itemsize == 2 and query.shape[-1] <= 192  # the limit on all GPUs
    return is_supported and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _repeat_kv_heads(query: Tensor, *kv_tensors: Tensor) -> list[Tensor]:
    return [tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in kv_tensors]
