"""Whole models, with random weights, and their inputs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, tuple[Tensor, ...]]


class Model(NamedTuple):
    """`build` takes a size, which is the batch or, for Mistral, the number of tokens."""

    build: Callable[[int], Built]
    dtype: torch.dtype
    gpu_size: int
    cpu_size: int


class _Text(nn.Module):
    """Gives a model of transformers one tensor for a result."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(*inputs).last_hidden_state


def _vision(name: str, batch: int, form: torch.memory_format = torch.contiguous_format) -> Built:
    import timm  # noqa: PLC0415 (only some models need it)

    model: Any = timm.create_model(name)
    model.to(memory_format=form)
    images = torch.randn(batch, 3, 224, 224).contiguous(memory_format=form)
    # As these models start out, whole branches are scaled to nothing, and a wrong layer would go unseen.
    with torch.no_grad():
        for label, parameter in model.named_parameters():
            if parameter.dim() == 1 and not label.endswith("bias"):
                parameter.clamp_(min=0.2)
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], model)
    return model, (images,)


def _bert(batch: int, tokens: int) -> Built:
    from transformers import BertConfig, BertModel  # noqa: PLC0415

    config = BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    lengths = torch.linspace(tokens, tokens // 8, batch)
    mask = (torch.arange(tokens) < lengths[:, None]).long()
    return _Text(BertModel(config)), (torch.randint(config.vocab_size, mask.shape), mask)


def _mistral(tokens: int) -> Built:
    from transformers import MistralConfig, MistralModel  # noqa: PLC0415

    config = MistralConfig(
        hidden_size=2048,
        intermediate_size=7168,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=4,
        sliding_window=tokens // 4,
        use_cache=False,
    )
    return _Text(MistralModel(config)), (torch.randint(config.vocab_size, (1, tokens)),)


MODELS = {
    "vit": Model(functools.partial(_vision, "vit_base_patch16_224"), torch.float32, 64, 2),
    "bert": Model(functools.partial(_bert, tokens=512), torch.float32, 32, 2),
    "mistral": Model(_mistral, torch.bfloat16, 16384, 64),
    "resnet": Model(functools.partial(_vision, "resnet50"), torch.float32, 128, 4),
    "efficientnet": Model(functools.partial(_vision, "efficientnet_b0"), torch.float32, 128, 4),
    "convnext": Model(functools.partial(_vision, "convnext_tiny", form=torch.channels_last), torch.bfloat16, 128, 1),
    "bert-short": Model(functools.partial(_bert, tokens=128), torch.bfloat16, 1, 1),
}
