"""Records what single operations are given inside pretrained models."""

from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from matplotlib import cbook, image
from torch import Tensor, nn
from torch.nn import functional

_TOKENS = 384


def _tap(loss: Callable[[], Tensor], *modules: nn.Module) -> list[tuple[Tensor, ...]]:
    """Returns each module's input and output, and the loss's gradients of both."""
    seen: list[Tensor] = []
    for module in modules:
        module.register_forward_hook(lambda _module, inputs, output: seen.extend((inputs[0], output)))
    gradients = torch.autograd.grad(loss(), seen)
    # As loss scaling would, this keeps them in f16's range.
    scaled = [gradient / gradient.abs().max() for gradient in gradients]
    return [(*seen[i : i + 2], *scaled[i : i + 2]) for i in range(0, len(seen), 2)]


def _gpt2() -> dict[str, list[Tensor]]:
    """The fifth block's attention and output projection, while it predicts a page of Python's manual."""
    from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: PLC0415 (a saved record needs no model)

    name, text = "openai-community/gpt2", " ".join(topics["execmodel"].split())
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", truncation=True, max_length=_TOKENS)
    model = AutoModelForCausalLM.from_pretrained(name)
    block = model.transformer.h[4].attn
    taps = _tap(lambda: model(**tokens, labels=tokens.input_ids).loss, block.c_attn, block.c_proj)
    (_, qkv, _, _), (o, _, d_o, dy) = taps
    return {
        "attention": [x.unflatten(-1, (block.num_heads, -1)).transpose(1, 2) for x in (*qkv.chunk(3, -1), d_o)],
        "linear": [o, block.c_proj.weight.T, block.c_proj.bias, dy],
    }


def _resnet() -> dict[str, list[Tensor]]:
    """A 3 x 3 convolution of the second stage, while it classifies Matplotlib's sample photograph."""
    import timm  # noqa: PLC0415

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    pixels = torch.tensor(image.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))) / 255
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    picture = functional.interpolate(((pixels - mean) / deviation).permute(2, 0, 1)[None], 224, mode="area")
    layer = model.layer2[1].conv2
    ((x, _, _, dy),) = _tap(lambda: -model(picture).log_softmax(-1).max(), layer)
    return {"convolution": [x, layer.weight, dy]}


def record() -> dict[str, list[Tensor]]:
    """Returns each operation's inputs, followed by the gradient of its output."""
    return {
        name: [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]
        for name, tensors in (_gpt2() | _resnet()).items()
    }
