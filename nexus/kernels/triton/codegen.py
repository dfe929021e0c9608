"""Translates a PyTorch function of one tile into Triton statements, by running it once.

A tile has the shape (blocks, BLOCK_SIZE). Every tensor in the function holds one value per element,
one per block, or one in all, so a reshape never moves data. Each storage is then a Triton variable,
a view is an alias of it, and an in-place operator assigns it again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nexus._torch import (
    OperatorMode,
    OpOverload,
    get_named_arguments,
    get_overload_packet,
)

BLOCK_SIZE = 32
_EXAMPLE_BLOCK_COUNT = 3

_TRITON_TYPE_NAMES = {
    torch.bool: "int1",
    torch.float8_e4m3fn: "float8e4nv",
    torch.float8_e5m2: "float8e5",
}

# The fields are the argument names in each operator's schema, where `input` is named `self`.
_COMPARISONS = {
    "eq": "{self} == {other}",
    "ne": "{self} != {other}",
    "lt": "{self} < {other}",
    "le": "{self} <= {other}",
    "gt": "{self} > {other}",
    "ge": "{self} >= {other}",
}
_EXPRESSIONS = _COMPARISONS | {
    "_to_copy": "{self}",
    "clone": "{self}",
    "copy": "{src}",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "addcmul": "tl.fma({value} * {tensor2}, {tensor1}, {self})",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "interpolate({self}, {end}, {weight})",
    "neg": "-{self}",
    "abs": "tl.abs({self})",
    "sign": "tl.where({self} > 0, 1.0, tl.where({self} < 0, -1.0, 0.0))",
    "reciprocal": "1.0 / {self}",
    "sqrt": "sqrt({self})",
    "rsqrt": "1.0 / sqrt({self})",
    "exp": "tl.exp({self})",
    "log": "tl.log({self})",
    "round": "round_to_even({self})",
    "maximum": "maximum({self}, {other})",
    "minimum": "minimum({self}, {other})",
    "clamp_min": "maximum({self}, {min})",
    "clamp_max": "minimum({self}, {max})",
    "clamp": "minimum(maximum({self}, {min}), {max})",
    "where": "tl.where({condition}, {self}, {other})",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_left_shift": "{self} << {other}",
    "bitwise_right_shift": "{self} >> {other}",
    "__lshift__": "{self} << {other}",
    "__rshift__": "{self} >> {other}",
    "scalar_tensor": "{s}",
}

# The functions that the statements call. They treat NaNs and ties as torch does.
HELPERS = """
@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)

@triton.jit
def add(a, b):
    return a + b

@triton.jit
def interpolate(start, end, weight):
    is_near_start = tl.abs(weight) < 0.5
    factor = tl.where(is_near_start, weight, weight - 1.0)
    return tl.fma(factor, end - start, tl.where(is_near_start, start, end))

@triton.jit
def sqrt(x):
    is_small = x < 2.0**-100  # tl.sqrt flushes subnormals to 0, and tl.sqrt_rn branches
    root = tl.sqrt(tl.where(is_small, x * 2.0**64, x))
    return tl.where(is_small, root * 2.0**-32, root)

@triton.jit
def round_to_even(x):
    anchor = tl.where(x < 0, -8388608.0, 8388608.0)  # from 2^23 on, every fp32 value is an integer
    return tl.where(tl.abs(x) < 8388608.0, (x + anchor) - anchor, x)
"""


def get_triton_type(dtype: torch.dtype) -> str:
    """Return the Triton expression for `dtype`."""
    return f"tl.{_TRITON_TYPE_NAMES.get(dtype, str(dtype).removeprefix('torch.'))}"


def create_example(dtype: torch.dtype, columns: int | None) -> Tensor:
    """Return a tile with `columns` values per block, or a scalar if `columns` is None."""
    shape = () if columns is None else (_EXAMPLE_BLOCK_COUNT, columns)
    return torch.ones(shape, dtype=dtype, device="cpu")


class TileTranslator(OperatorMode):
    """Records a Triton statement for each operator. An unknown one raises `NotImplementedError`.

    The statements may read `index`, the index of each element in its tensor, and `mask`, which is
    false for the padding of a tile.

    Args:
        inputs: The examples that the function receives, by the name of their Triton variable.
    """

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self.statements: list[str] = []
        self._variables: dict[int, tuple[str, Tensor]] = {}  # the tensor keeps its address in use
        self._sums: set[int] = set()
        for name, tensor in inputs.items():
            self._variables[tensor.data_ptr()] = name, tensor

    def get_expression(self, tensor: Tensor) -> str:
        """Return the expression for the current value of `tensor`."""
        if tensor.data_ptr() not in self._variables:
            raise NotImplementedError("a multi-tensor kernel reads only its arguments, in full")
        name, stored = self._variables[tensor.data_ptr()]
        if tensor.dtype == stored.dtype:
            return name
        return f"{name}.to({get_triton_type(tensor.dtype)}, bitcast=True)"

    def is_sum(self, value: Any) -> bool:
        """Return whether `value` is an fp64 sum over the tile, which the caller must complete."""
        return isinstance(value, Tensor) and value.data_ptr() in self._sums

    def dispatch_operator(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor) or any(map(self.is_sum, [*args, *kwargs.values()])):
            raise NotImplementedError(f"{op} is not elementwise, or reads a sum")
        if op.is_view:
            if result.numel() != args[0].numel() or not result.is_contiguous():
                raise NotImplementedError(f"{op} reorders or drops elements")
            return result
        expression = self._translate_operator(op, get_named_arguments(op, args, kwargs), result)
        name = f"value{len(self.statements)}"
        dtype = torch.float64 if self.is_sum(result) else result.dtype
        self.statements.append(f"{name} = ({expression}).to({get_triton_type(dtype)})")
        self._variables[result.data_ptr()] = name, result
        return result

    def _translate_operator(self, op: OpOverload, arguments: dict[str, Any], result: Tensor) -> str:
        name = str(get_overload_packet(op)).removeprefix("aten.")
        name = name if name.endswith("__") else name.removesuffix("_")
        source = arguments.get("self")
        if name == "arange" and result.numel() == _EXAMPLE_BLOCK_COUNT * BLOCK_SIZE:
            return "index"
        if name == "amax" and result.numel() == _EXAMPLE_BLOCK_COUNT:
            return f"tl.reduce({self._cast_operand(source, result.dtype)}, 1, maximum)[:, None]"
        if name == "sum" and result.ndim == 0:
            self._sums.add(result.data_ptr())
            terms = f"tl.where(mask, {self._cast_operand(source, torch.float64)}, 0.0)"
            return f"tl.reduce(tl.reduce({terms}, 1, add), 0, add)"
        if name == "pow" and not torch.is_tensor(exponent := arguments["exponent"]):
            name, arguments = "mul" if exponent == 2 else name, {"self": source, "other": source}
        if name == "clamp" and None in map(arguments.get, ("min", "max")):
            name = "clamp_min" if arguments.get("max") is None else "clamp_max"
        if name not in _EXPRESSIONS or arguments.get("rounding_mode") or arguments.get("decimals"):
            raise NotImplementedError(f"{op} has no translation to Triton")
        dtype = result.dtype
        if name in _COMPARISONS:
            dtype = torch.result_type(arguments["self"], arguments["other"])
        operands = {
            key: self._cast_operand(value, torch.bool if key == "condition" else dtype)
            for key, value in ({"alpha": 1, "value": 1} | arguments).items()
            if f"{{{key}}}" in _EXPRESSIONS[name]
        }
        return _EXPRESSIONS[name].format_map(operands)

    def _cast_operand(self, value: Any, dtype: torch.dtype) -> str:
        if isinstance(value, Tensor):
            return f"{self.get_expression(value)}.to({get_triton_type(dtype)})"
        literal = f'float("{value}")' if dtype.is_floating_point else int(value)
        return f"tl.full((), {literal}, {get_triton_type(dtype)})"


def translate_function(
    function: Callable[[], Any], inputs: dict[str, Tensor]
) -> tuple[list[str], dict[str, str], Sequence[str]]:
    """Run `function`, and return its statements, the inputs it assigned, and the sums it returned.

    Args:
        function: A function that reads and modifies `inputs`, and returns None or a tuple of sums.
        inputs: Results of `create_example`, by the name of their Triton variable.
    """
    with TileTranslator(inputs) as translator:
        sums = function() or ()
    if not all(map(translator.is_sum, sums)):
        raise NotImplementedError("a multi-tensor kernel can return only sums")
    values = {name: translator.get_expression(tensor) for name, tensor in inputs.items()}
    assigned = {name: value for name, value in values.items() if value != name}
    return translator.statements, assigned, [*map(translator.get_expression, sums)]
