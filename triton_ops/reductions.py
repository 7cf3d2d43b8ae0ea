"""How messages are formed, gated and reduced: the policies of the kernels, as in csrc/cpu/.

REDUCE is "sum", "mean", "max" or "min". A partial result is a value and the number of messages
that tie for it; a sum ignores the ties, and the compiler then drops them.
"""

import triton
import triton.language as tl


@triton.jit
def form_message(x: tl.tensor, attr: tl.tensor, weight: tl.tensor, RELU: tl.constexpr) -> tl.tensor:
    """Returns the message of `x`.

    `x` has the accumulator's type. A gate finds ties by repeating these very operations.
    """
    if attr is not None:
        x += attr.to(x.dtype)
    if RELU:
        x = tl.where(x < 0, 0, x)
    if weight is not None:
        x *= weight.to(x.dtype)
    return x


@triton.jit
def is_tied(message: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Tells which messages tie with the best. NaN beats every number, and ties with NaN."""
    return (message == best) | (message != message)


@triton.jit
def pass_gate(
    value: tl.tensor,
    x: tl.tensor,
    attr: tl.tensor,
    weight: tl.tensor,
    best: tl.tensor,
    RELU: tl.constexpr,
) -> tl.tensor:
    """Zeroes `value` where the message that these form is cut by its ReLU, or is not `best`."""
    x = x.to(value.dtype)
    if best is not None:
        value = tl.where(is_tied(form_message(x, attr, weight, RELU), best.to(x.dtype)), value, 0)
    if RELU:
        value = tl.where(x + attr.to(x.dtype) <= 0, 0, value)
    return value


@triton.jit
def neutral(zeros: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    if REDUCE == "max":
        zeros -= float("inf")
    if REDUCE == "min":
        zeros += float("inf")
    return zeros


@triton.jit
def take(
    value: tl.tensor,
    ties: tl.tensor,
    message: tl.tensor,
    count: tl.tensor,
    due: tl.tensor,
    REDUCE: tl.constexpr,
) -> tl.tuple:
    """Takes in a message that stands for `count` equal ones. One that is not `due` must be 0."""
    if REDUCE == "max" or REDUCE == "min":
        better = message > value if REDUCE == "max" else message < value
        best = tl.where(due & (better | (message != message)), message, value)
        ties = tl.where(is_tied(value, best), ties, 0)
        ties = tl.where(due & is_tied(message, best), ties + count, ties)
        value = best
    else:
        value += message
    return value, ties


@triton.jit
def fold_rows(value: tl.tensor, ties: tl.tensor, REDUCE: tl.constexpr) -> tl.tuple:
    """Merges the partial results in a tile's rows into one row."""
    if REDUCE == "max" or REDUCE == "min":
        if REDUCE == "max":
            best = tl.max(value, 0, keep_dims=True)
        else:
            best = tl.min(value, 0, keep_dims=True)
        nan = tl.sum(tl.where(value != value, value, 0), 0, keep_dims=True)  # which those skip
        best = tl.where(nan != nan, nan, best)
        count = tl.sum(tl.where(is_tied(value, best), ties, 0), 0, keep_dims=True)
    else:
        best = tl.sum(value, 0, keep_dims=True)
        count = best
    return best, count


@triton.jit
def divide(values: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """Divides and rounds to nearest, which Triton's `/` does not in float32."""
    counts = counts.to(values.dtype)
    return values / counts if values.dtype == tl.float64 else tl.div_rn(values, counts)


@triton.jit
def finish(value: tl.tensor, degree: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    """Returns the result of `degree` messages, which is 0 for none."""
    if REDUCE == "mean":
        value = divide(value, tl.maximum(degree, 1))
    if REDUCE == "max" or REDUCE == "min":
        value = tl.where(degree > 0, value, 0)
    return value
