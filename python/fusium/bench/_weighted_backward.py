"""The backward passes of linear layers and convolution, alone and with all their gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusium._cases import Case
from fusium._errors import Error
from fusium._options import geometry
from fusium.bench._weighted import Weighted, to_tf32
from fusium.bench._workloads import Benchmark, Call, Check, Contender, Inputs, check_gradients
from fusium.torch._operators import weighted_backward


class WeightedBackward(Weighted):
    """A Benchmark. Its inputs are dy, x and the weight, and its output is the list of gradients."""

    def make_inputs(self) -> Inputs:
        if self.post:
            raise Error("a backward case has post-ops; expected none", "unsupported")
        x, weight = super().make_inputs()[:2]
        return self._random(*self._product(x.to("meta"), weight.to("meta")).shape), x, weight

    def fusium(self, inputs: Inputs) -> Call:
        options = (
            geometry(**self.options, transposed=self.transposed, output_padding=0)
            if self.spatial
            else ([], [], [], [], [], 0, False)
        )
        return lambda: weighted_backward(*inputs, [True, True, self.count == 3], *options)

    def peers(self) -> dict[str, Contender]:
        return {"pytorch": lambda inputs: lambda: self._gradients(*inputs)}

    def stock(self, inputs: Inputs) -> Call:
        """Is both passes, since only autograd leads to the drop-in's backward pass of a linear layer."""
        dy, x, weight = inputs
        bias = dy.new_zeros(dy.shape[1])
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)[: self.count]]
        return torch.enable_grad()(lambda: torch.autograd.grad(self._product(*leaves), leaves, dy))

    def checker(self, inputs: Inputs) -> Check:
        def formula(tensors: Sequence[Tensor]) -> list[Tensor]:
            with torch.backends.cudnn.flags(enabled=False):
                return self._gradients(*(t.double() for t in tensors))

        exact = formula(inputs)
        plain = formula([to_tf32(t) for t in inputs]) if self.tf32 else exact
        return check_gradients([gradient.to(self.dtype) for gradient in plain], exact)

    def _gradients(self, dy: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
        """Calls what PyTorch's autograd calls."""
        if not self.spatial:
            return [dy @ weight, dy.T @ x, *([dy.sum(0)] if self.count == 3 else [])]
        options = *self._per_axis("stride", "padding", "dilation"), self.transposed, [0] * self.spatial
        gradients = torch.ops.aten.convolution_backward(
            dy, x, weight, [dy.shape[1]], *options, self.options["groups"], [True, True, self.count == 3]
        )
        return list(gradients[: self.count])


def weighted_pass(case: Case, device: torch.device) -> Benchmark:
    """Returns the benchmark of the pass that the case asks for."""
    return (WeightedBackward if case.get("backward") else Weighted)(case, device)
