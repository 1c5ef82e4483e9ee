"""The SOAP optimizer, and a faster start for torch's optimizers."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.adam import adam

Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)
_FUSED_ADAM_OPTIONS: dict[str, Any] = {"fused": True, "amsgrad": False, "weight_decay": 0.0, "maximize": False}


def skip_compiler_import(cls: type[Optimizer]) -> type[Optimizer]:
    """Return a subclass of an optimizer that behaves the same, but does not import torch's compiler.

    Torch decorates these methods to hide them from `torch.compile`, and the decorators' import takes a second.
    """
    names = ("add_param_group", "zero_grad", "state_dict", "load_state_dict", "step")
    methods = {name: inspect.unwrap(getattr(cls, name)) for name in names}
    return type(cls.__name__, (cls,), methods | {"step": torch.no_grad()(methods["step"]), "__doc__": cls.__doc__})


@skip_compiler_import
class Soap(torch.optim.Optimizer):
    """SOAP (Vyas et al. 2024): Adam in the eigenbasis of each weight matrix's gradients.

    A basis is refreshed every `refresh_interval` steps. `max_basis_sizes` limit the output and the input axes that get
    one. By default only inputs do, which on small networks learns as quickly at half the cost. With `has_stacks`, a
    parameter of three axes is a stack of matrices instead of a convolution's kernel.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        refresh_interval: int = 20,
        max_basis_sizes: tuple[int, int] = (0, 256),
        has_stacks: bool = False,
    ) -> None:
        options = {"refresh_interval": refresh_interval, "max_basis_sizes": max_basis_sizes, "has_stacks": has_stacks}
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, **options})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Take one step down the parameters' gradients."""
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = [self.state[each] or self._initialize(each, group["max_basis_sizes"]) for each in parameters]
            gradients = [
                _rotate_gradient(self._view_as_matrices(each.grad), state, group)
                for each, state in zip(parameters, states, strict=True)
            ]
            # Adam moves a vector itself. For a matrix it moves a zero, which is rotated back.
            outputs = [
                parameter if parameter.ndim < 2 else torch.zeros_like(gradient)
                for parameter, gradient in zip(parameters, gradients, strict=True)
            ]
            means, squares = [state["exp_avg"] for state in states], [state["exp_avg_sq"] for state in states]
            steps = [torch.scalar_tensor(state["step"] - 1, device=state["exp_avg"].device) for state in states]
            options = {"lr": group["lr"], "eps": group["eps"], "beta1": group["betas"][0], "beta2": group["betas"][1]}
            adam(outputs, gradients, means, squares, [], steps, **options, **_FUSED_ADAM_OPTIONS)
            for parameter, state, output in zip(parameters, states, outputs, strict=True):
                if output is not parameter:
                    parameter.add_(_rotate(output, state, inverse=True).view(parameter.shape))

    def _initialize(self, parameter: Tensor, max_basis_sizes: tuple[int, int]) -> dict[str, Any]:
        matrix, state = self._view_as_matrices(parameter), self.state[parameter]
        state.update(step=0, exp_avg=torch.zeros_like(matrix), exp_avg_sq=torch.zeros_like(matrix))
        for axis, size in enumerate(matrix.shape[-2:] if matrix.ndim > 1 else ()):
            if 1 < size <= max_basis_sizes[axis]:
                state[f"covariance{axis}"] = covariance = matrix.new_zeros(*matrix.shape[:-2], size, size)
                state[f"basis{axis}"] = covariance + torch.eye(size).to(matrix)
        return state

    def _view_as_matrices(self, tensor: Tensor) -> Tensor:
        is_kernel = tensor.ndim > (3 if self.defaults["has_stacks"] else 2)
        return (tensor.flatten(1) if is_kernel else tensor).contiguous()  # fused Adam ignores strides


def _rotate(matrix: Tensor, state: dict[str, Any], inverse: bool = False) -> Tensor:
    multiply = torch.mm if matrix.ndim == 2 else torch.bmm
    if (left := state.get("basis0")) is not None:
        matrix = multiply(left if inverse else left.mT, matrix)
    if (right := state.get("basis1")) is not None:
        matrix = multiply(matrix, right.mT if inverse else right)
    return matrix


def _rotate_gradient(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    """Count a step, add the gradient to the covariances, and return it in their eigenbasis."""
    state["step"] += 1
    beta = group["betas"][1]
    accumulate = Tensor.addmm_ if gradient.ndim == 2 else Tensor.baddbmm_
    if "covariance0" in state:
        accumulate(state["covariance0"], gradient, gradient.mT, beta=beta, alpha=1 - beta)
    if "covariance1" in state:
        accumulate(state["covariance1"], gradient.mT, gradient, beta=beta, alpha=1 - beta)
    if state["step"] % group["refresh_interval"] == 1:
        _refresh_bases(state)
    return _rotate(gradient, state)


def _refresh_bases(state: dict[str, Any]) -> None:
    """Improve the bases by one round of orthogonal iteration, and carry the moments over to them."""
    mean = _rotate(state["exp_avg"], state, inverse=True)
    for axis in range(2):
        if (basis := state.get(f"basis{axis}")) is not None:
            product = state[f"covariance{axis}"] @ basis
            order = (basis * product).sum(-2, keepdim=True).argsort(descending=True, stable=True)
            state["exp_avg_sq"] = state["exp_avg_sq"].take_along_dim(order if axis else order.mT, axis - 2).contiguous()
            basis.copy_(torch.linalg.qr(product.take_along_dim(order, -1)).Q)
    state["exp_avg"] = _rotate(mean, state)
