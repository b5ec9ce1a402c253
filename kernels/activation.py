"""The activations and their derivatives. Comparisons point the way PyTorch's do, so NaN and a kink take its branch."""

import triton
import triton.language as tl

from .settings import ACTIVATIONS

_NAMES = (None, "relu", "leaky_relu", "prelu", "relu6", "hardswish", "elu", "silu", "gelu", "gelu_tanh", "mish")
_NONE, _RELU, _LEAKY_RELU, PRELU, _RELU6, _HARDSWISH, _ELU, _SILU, _GELU, _GELU_TANH, _MISH = (
    tl.constexpr(ACTIVATIONS.index(name)) for name in _NAMES
)


@triton.jit
def _gated(z, w, dw, ddw):
    """Return z * sigmoid(w) and its two derivatives, given w's."""
    small = tl.exp(-tl.abs(w))
    large = 1 / (1 + small)
    gate, spread = tl.where(w > 0, large, small * large), small * large * large
    rise = spread * dw  # It is 0 long before z * dw overflows.
    return z * gate, gate + z * rise, 2 * rise + z * (spread * ddw + (1 - 2 * gate) * rise * dw)


@triton.jit
def _curve(z, slope, ACTIVATION: tl.constexpr):
    """Return f(z), f'(z) and f''(z), then where no gradient passes, even an infinite one. Unused ones compile away.

    PReLU's third is the derivative of f' by the slope.
    """
    second, flat = 0.0, False
    if ACTIVATION == _RELU:
        value, first, flat = tl.where(z <= 0, 0.0, z), 1.0, z <= 0
    elif ACTIVATION == _LEAKY_RELU or ACTIVATION == PRELU:
        value, first = tl.where(z > 0, z, z * slope), tl.where(z > 0, 1.0, slope)
        if ACTIVATION == PRELU:
            second = tl.where(z > 0, 0.0, 1.0)
    elif ACTIVATION == _RELU6:
        value, first, flat = tl.where(z <= 0, 0.0, tl.where(z >= 6, 6.0, z)), 1.0, (z <= 0) | (z >= 6)
    elif ACTIVATION == _HARDSWISH:
        value, flat = z * tl.minimum(tl.maximum(z + 3, 0.0), 6.0) * (1 / 6), z <= -3
        first, second = tl.where(z < 3, z * (1 / 3) + 0.5, 1.0), tl.where(tl.abs(z) < 3, 1 / 3, 0.0)
    elif ACTIVATION == _ELU:
        below = tl.minimum(z, 0.0)
        grown = tl.exp(below)
        # Near 0, e^z - 1 cancels.
        series = 1 + below * (1 / 2 + below * (1 / 6 + below * (1 / 24 + below * (1 / 120 + below * (1 / 720)))))
        value = tl.where(z <= 0, slope * tl.where(z > -0.25, below * series, grown - 1), z)
        first, second = tl.where(z <= 0, slope * grown, 1.0), tl.where(z < 0, slope * grown, 0.0)
    elif ACTIVATION == _SILU:
        value, first, second = _gated(z, z, 1.0, 0.0)
    elif ACTIVATION == _GELU:
        mass, density = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476), 0.3989422804014327 * tl.exp(-0.5 * z * z)
        value, first, second = z * mass, mass + z * density, density * (2 - z * z)
    elif ACTIVATION == _GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2 u).
        LINEAR: tl.constexpr = 1.5957691216057308
        CUBIC: tl.constexpr = 0.044715 * LINEAR
        value, first, second = _gated(z, z * (LINEAR + CUBIC * z * z), LINEAR + 3 * CUBIC * z * z, 6 * CUBIC * z)
    elif ACTIVATION == _MISH:  # tanh(softplus(z)) is n / (n + 2), with n = e^z (e^z + 2).
        near = tl.where(z > 20, 20.0, z)
        grown = tl.exp(near)
        inverse = 1 / (grown * (grown + 2) + 2)
        gate, sigmoid = grown * (grown + 2) * inverse, grown / (1 + grown)
        rise = sigmoid * (2 * inverse) * (1 + gate)
        value, first, second = z * gate, gate + near * rise, rise * (2 + near * (1 - sigmoid - 2 * gate * sigmoid))
    else:
        tl.static_assert(ACTIVATION == _NONE, "unknown ACTIVATION: add it to kernels/activation.py")
        value, first = z, 1.0
    return value, first, second, flat


@triton.jit
def activate(z, slope, ACTIVATION: tl.constexpr):
    if ACTIVATION != _NONE:
        z = _curve(z, slope, ACTIVATION)[0]
    return z


@triton.jit
def activation_backward(grad, z, slope, ACTIVATION: tl.constexpr):
    """Return the gradient of z, given the gradient of `activate(z)`."""
    if ACTIVATION == _LEAKY_RELU:  # Its slope as a tensor would take registers that layer norm's backward lacks.
        grad = tl.where(z > 0, grad, grad * slope)
    elif ACTIVATION != _NONE:
        curve = _curve(z, slope, ACTIVATION)
        grad = tl.where(curve[3], 0.0, grad * curve[1])
    return grad


@triton.jit
def curvature(z, slope, ACTIVATION: tl.constexpr):
    return _curve(z, slope, ACTIVATION)[2]
