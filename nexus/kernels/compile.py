"""Runs a PyTorch function either compiled or eagerly, and records which path it took.

An update rule is a chain of elementwise operators, each of which reads and writes its tensors in
full. The compiler fuses them into one kernel: vectorized C++ on a CPU, Triton on a GPU. Compilation
takes seconds, so it pays off only for a large model.
"""

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from nexus._torch import compile_for_any_length, is_compiler_disabled, is_in_dispatch_mode
from nexus.kernels.backends import Backend, Kernel, find_missing_toolchain, get_kernel
from nexus.kernels.triton.multi_tensor import (
    MultiTensorKernel,
    Operand,
    compile_multi_tensor_kernel,
)

Result = TypeVar("Result")
CompileOption = bool | Literal["inductor", "triton"] | None

MIN_ELEMENTS_TO_COMPILE = 1 << 22
_EXAMPLE_NUMEL = 1 << 20  # kernels are tuned for this size and correct for any size
_PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

MIN_ELEMENTS_TO_FUSE = 1 << 19  # per tensor, for a function that runs many times per step
_MAX_STATIC_BLOCK_SIZE = 256
_EXAMPLE_BLOCK_SHAPE = (43, 1031, 769)  # distinct, or the tracer would unify them
_MIN_EXAMPLE_ROWS = 521  # with fewer, Inductor splits a long row's reduction over several kernels
_ACTIVE_BUILDER: ContextVar[Callable[..., Any] | None] = ContextVar("builder", default=None)

OperandLayout = tuple[torch.dtype, tuple[int | None, ...]]  # None marks a dynamic dimension


class KernelDispatcher:
    """Chooses between compiled and eager execution for each step, and reports the choice.

    Args:
        compile: True or a backend's name always compiles, False never does, and None compiles only
            for large models.
    """

    def __init__(self, compile: CompileOption = None) -> None:
        self.compile = compile
        self.compiler_error: str | None = None
        self._eager_reason: str | None = "no step yet"
        self._ran_compiled = self._ran_multi_tensor = False

    @property
    def code_path(self) -> str:
        """How the last step ran: "compiled", "compiled (multi-tensor)" or "eager (<reason>)"."""
        if self._ran_compiled:
            return "compiled (multi-tensor)" if self._ran_multi_tensor else "compiled"
        return f"eager ({self._eager_reason or 'nothing to fuse'})"

    def begin_step(self, numel: int) -> None:
        """Decide whether the calls of the next step may be compiled.

        Args:
            numel: The total number of elements that the step updates.
        """
        self._ran_compiled = self._ran_multi_tensor = False
        if self.compile is False:
            self._eager_reason = "compile=False"
        elif self.compile is None and numel < MIN_ELEMENTS_TO_COMPILE:
            self._eager_reason = "small model"
        elif is_in_dispatch_mode():
            # A kernel would hide its operators from the mode, and fake tensors have no storage.
            self._eager_reason = "under a dispatch mode"
        elif is_compiler_disabled():
            self._eager_reason = "torch.compile is turned off"
        else:
            self._eager_reason = self.compiler_error

    def run(
        self,
        function: Callable[..., Result],
        source: Tensor,
        operands: list[Tensor],
        scalars: dict[str, Tensor],
        *constants: Hashable,
    ) -> Result:
        """Call an elementwise function on tensors of one shape, and return its result.

        A kernel receives flattened tensors, so it serves all shapes and all values of `scalars`.

        Args:
            function: Called as `function(source, operands, scalars, *constants)`.
            source: A tensor that the function only reads.
            operands: Tensors that the function may modify in place.
            scalars: Named 0-d tensors.
            *constants: Hashable values. Each combination is compiled separately.
        """
        if self.should_compile(source.device) and (vectors := _flatten_operands(source, operands)):
            dtypes = tuple(vector.dtype for vector in vectors)
            scalar_dtypes = tuple((name, scalar.dtype) for name, scalar in scalars.items())
            if kernel := self._build_kernel(
                _compile_elementwise_kernel,
                function,
                constants,
                source.device,
                dtypes,
                scalar_dtypes,
            ):
                return cast(Result, kernel(*vectors, *scalars.values()))
        return function(source, operands, scalars, *constants)

    def run_blockwise(
        self,
        function: Callable[..., Result],
        source: Tensor,
        operands: list[Tensor],
        scalars: dict[str, Tensor],
        *constants: Hashable,
        max_static_size: int = _MAX_STATIC_BLOCK_SIZE,
    ) -> Result:
        """Call a function on tensors of shape (blocks, size) or (blocks, size, columns).

        A kernel is specialized on the block size, so that its loops unroll, and serves any number
        of blocks. The block size may differ between tensors: it is 1 for scales.

        Args:
            function: Called as `function(source, operands, scalars, *constants)`.
            source: A tensor that the function only reads.
            operands: Tensors that the function may modify in place.
            scalars: Named 0-d tensors.
            *constants: Hashable values. Each combination is compiled separately.
            max_static_size: The largest block size that a kernel is specialized on.
        """
        tensors = [source, *operands]
        if self.should_compile(source.device) and _are_kernel_compatible(tensors):
            layouts = tuple(_get_layout(tensor, max_static_size) for tensor in tensors)
            scalar_dtypes = tuple((name, scalar.dtype) for name, scalar in scalars.items())
            if kernel := self._build_kernel(
                _compile_blockwise_kernel,
                function,
                constants,
                source.device,
                layouts,
                scalar_dtypes,
            ):
                return cast(Result, kernel(*(t.detach() for t in tensors), *scalars.values()))
        return function(source, operands, scalars, *constants)

    def build_multi_tensor_kernel(
        self,
        function: Callable[..., Any],
        constants: tuple[Hashable, ...],
        device: torch.device,
        operands: tuple[Operand, ...],
        scalars: dict[str, Tensor],
    ) -> MultiTensorKernel | None:
        """Return a Triton kernel that runs `function` on many tensors, or None in an eager step.

        Args:
            function: Called as `function(source, operands, scalars, *constants)` on one tile.
            constants: Hashable values. Each combination is compiled separately.
            device: The device of the tensors.
            operands: The storage of the source and of each operand.
            scalars: Named 0-d tensors.
        """
        if not self.should_compile(device):
            return None
        scalar_dtypes = tuple((name, scalar.dtype) for name, scalar in scalars.items())
        arguments = function, constants, device, operands, scalar_dtypes
        kernel = self._build_kernel(compile_multi_tensor_kernel, *arguments)
        self._ran_multi_tensor |= kernel is not None
        return kernel

    def should_compile(self, device: torch.device) -> bool:
        """Return whether the current step runs compiled kernels.

        Args:
            device: The device of the tensors.
        """
        if self._eager_reason is None:
            self._eager_reason = find_missing_toolchain(device.type)
        return self._eager_reason is None

    def _build_kernel(self, builder: Callable[..., Result], *arguments: Hashable) -> Result | None:
        token = _ACTIVE_BUILDER.set(builder)
        try:
            kernel = builder(*arguments)
        except Exception as error:  # no tensor has been modified yet, so eager execution is safe
            self._eager_reason = self.compiler_error = "the compiler failed"
            warnings.warn(f"Running eagerly because the compiler failed: {error}", stacklevel=3)
            return None
        finally:
            _ACTIVE_BUILDER.reset(token)
        self._ran_compiled = True
        return kernel

    def select_kernel(self, operation: str, device: torch.device, backend: Backend) -> Kernel:
        """Return a registered kernel. A Triton kernel counts as compiled in `code_path`.

        Args:
            operation: The name under which the kernel was registered.
            device: The device of the operands.
            backend: The backend to use outside a dispatch mode.
        """
        if is_in_dispatch_mode():
            backend = "torch"  # a dispatch mode cannot see inside a Triton kernel
        self._ran_compiled |= backend != "torch"
        return get_kernel(operation, device.type, backend)


_FUSION_DISPATCHER = KernelDispatcher(compile=True)


def run_fused(
    function: Callable[..., Result],
    source: Tensor,
    operands: list[Tensor],
    scalars: dict[str, Tensor],
    *constants: Hashable,
) -> Result:
    """Call a blockwise function outside an optimizer step, compiled if `source` is large.

    The code path is not reported, so `function` must give bitwise equal results on both paths.

    Args:
        function: Called as `function(source, operands, scalars, *constants)`.
        source: A tensor of shape (blocks, size) or (blocks, size, columns).
        operands: Further tensors with the same number of blocks.
        scalars: Named 0-d tensors.
        *constants: Hashable values. Each combination is compiled separately.
    """
    if (
        torch.compiler.is_compiling()
        or is_in_dispatch_mode()
        or source.numel() < MIN_ELEMENTS_TO_FUSE
    ):
        return function(source, operands, scalars, *constants)
    _FUSION_DISPATCHER.begin_step(source.numel())
    return _FUSION_DISPATCHER.run_blockwise(function, source, operands, scalars, *constants)


def get_fusion_fallback() -> str | None:
    """Return the code path of `run_fused` if compilation has failed in this process, else None."""
    return _FUSION_DISPATCHER.compiler_error and f"eager ({_FUSION_DISPATCHER.compiler_error})"


def is_being_compiled() -> bool:
    """Return whether `torch.compile` or a `KernelDispatcher` is tracing the caller."""
    return torch.compiler.is_compiling() or _ACTIVE_BUILDER.get() is not None


def is_being_compiled_to_cpp(tensor: Tensor) -> bool:
    """Return whether Inductor is tracing the caller for a C++ kernel.

    Args:
        tensor: One of the caller's operands.
    """
    if not (tensor.is_cpu and is_being_compiled()):
        return False
    # A multi-tensor kernel is traced on CPU tensors too, and becomes Triton.
    return torch.compiler.is_compiling() or _ACTIVE_BUILDER.get() is not compile_multi_tensor_kernel


def force_materialization(tensor: Tensor) -> Tensor:
    """Make Inductor store an intermediate result, instead of recomputing it in each consumer.

    Args:
        tensor: The result. It must not be modified afterwards.
    """
    return tensor.as_strided(tensor.shape, tensor.stride())


def _flatten_operands(source: Tensor, operands: list[Tensor]) -> list[Tensor] | None:
    """Return 1-D views in memory order, or None if a kernel cannot update them in place."""
    if not 2 <= source.numel() < 1 << 31:
        return None
    # A kernel dereferences raw pointers, and a tensor subclass may keep its data elsewhere.
    if not all(
        type(t) in _PLAIN_TENSOR_TYPES and t.device == source.device for t in (source, *operands)
    ):
        return None
    if not operands[0].is_contiguous():
        axes = sorted(range(source.ndim), key=operands[0].stride, reverse=True)
        source, operands = source.permute(axes), [tensor.permute(axes) for tensor in operands]
    if not all(tensor.is_contiguous() and tensor.shape == source.shape for tensor in operands):
        return None
    return [tensor.detach().view(-1) for tensor in (source.contiguous(), *operands)]


def _are_kernel_compatible(tensors: list[Tensor]) -> bool:
    return all(
        type(t) in _PLAIN_TENSOR_TYPES
        and t.device == tensors[0].device
        and t.is_contiguous()
        and 0 < t.numel() < 1 << 31
        for t in tensors
    )


def _get_layout(tensor: Tensor, max_static_size: int) -> OperandLayout:
    static_limits = (1, max_static_size, 1)
    sizes = zip(tensor.shape, static_limits, strict=False)
    return tensor.dtype, tuple(size if size <= limit else None for size, limit in sizes)


@functools.cache
def _compile_elementwise_kernel(
    function: Callable[..., Any],
    constants: tuple[Hashable, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...],
    scalars: tuple[tuple[str, torch.dtype], ...],
) -> Kernel:
    layouts = [(dtype, (None,)) for dtype in dtypes]
    return _compile_kernel(function, constants, device, layouts, scalars, (_EXAMPLE_NUMEL,))


@functools.cache
def _compile_blockwise_kernel(
    function: Callable[..., Any],
    constants: tuple[Hashable, ...],
    device: torch.device,
    layouts: tuple[OperandLayout, ...],
    scalars: tuple[tuple[str, torch.dtype], ...],
) -> Kernel:
    # A GPU kernel that is tuned on a small example would leave most of the device idle.
    sizes = layouts[0][1]
    distinct_sizes = [size + (size in sizes) for size in _EXAMPLE_BLOCK_SHAPE]
    example_shape = [size or default for size, default in zip(sizes, distinct_sizes, strict=False)]
    if sizes[0] is None and (sizes[1] or 0) > _MAX_STATIC_BLOCK_SIZE:
        example_shape[0] = _MIN_EXAMPLE_ROWS
    elif None in sizes:
        example_shape[sizes.index(None)] *= math.ceil(_EXAMPLE_NUMEL / math.prod(example_shape))
    return _compile_kernel(function, constants, device, layouts, scalars, example_shape)


def _compile_kernel(
    function: Callable[..., Any],
    constants: tuple[Hashable, ...],
    device: torch.device,
    layouts: Sequence[OperandLayout],
    scalars: tuple[tuple[str, torch.dtype], ...],
    example_shape: Sequence[int],
) -> Kernel:
    def call_with_flat_arguments(*tensors: Tensor) -> Any:
        for tensor, (_, sizes) in zip(tensors, layouts, strict=False):
            for axis, size in enumerate(sizes):
                if size:
                    int(tensor.shape[axis])  # reading a symbolic size specializes on it
        source, *operands = tensors[: len(layouts)]
        named_scalars = dict(zip(dict(scalars), tensors[len(layouts) :], strict=True))
        return function(source, operands, named_scalars, *constants)

    def create_example(dtype: torch.dtype, sizes: tuple[int | None, ...]) -> Tensor:
        shape = [size or example_shape[axis] for axis, size in enumerate(sizes)]
        return torch.empty(shape, dtype=dtype, device=device)

    # The first call may come from inside a model's forward pass.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        examples = [create_example(*layout) for layout in layouts]
        examples += [create_example(dtype, ()) for _, dtype in scalars]
        return compile_for_any_length(call_with_flat_arguments, examples)
