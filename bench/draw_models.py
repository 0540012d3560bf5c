"""Draws workloads from the layers of timm's and transformers' models: `python bench/draw_models.py gpu|cpu [seed]`.

Each case is one layer, chosen at random from a model that runs on the meta device at a random batch size and length.
"""

import functools
import json
import math
import random
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import timm
import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

Fields = dict[str, Any]


class Budget(NamedTuple):
    """What is drawn for a device, and how large a case may be."""

    counts: dict[str, int]
    dtypes: tuple[str, ...]
    batches: tuple[int, ...]
    longest: int
    operations: float
    elements: float


BUDGETS = {
    "gpu": Budget(
        {"sdpa": 44, "linear": 32, "conv": 44},
        ("bf16", "bf16", "f16", "f32"),
        (1, 1, 2, 3, 8, 13, 32, 50, 64, 256),
        6000,
        6e11,
        2e8,
    ),
    "cpu": Budget(
        {"sdpa": 20, "linear": 16, "conv": 24}, ("f32", "f32", "bf16"), (1, 1, 1, 2, 3, 8, 16), 1500, 3e9, 2e7
    ),
}

CONVOLUTIONAL = [
    "regnety_040",
    "regnetx_016",
    "densenet121",
    "mobilenetv3_large_100",
    "mobilenetv4_conv_medium",
    "efficientnetv2_rw_s",
    "ghostnet_100",
    "xception41",
    "res2net50_26w_4s",
    "repvgg_b1g4",
    "vgg16",
    "cspdarknet53",
    "dm_nfnet_f0",
    "mixnet_m",
    "rexnet_150",
    "dpn68",
    "resnest50d",
    "convnextv2_nano",
    "hgnetv2_b2",
    "fastvit_sa12",
    "focalnet_tiny_srf",
]
VISION_TRANSFORMERS = [
    "vit_small_patch14_dinov2",
    "vit_huge_patch14_clip_224",
    "vit_giant_patch14_224",
    "deit_tiny_patch16_224",
    "beit_base_patch16_224",
    "eva02_small_patch14_224",
    "pvt_v2_b2",
    "twins_svt_small",
    "maxvit_tiny_rw_224",
    "coatnet_0_rw_224",
    "tiny_vit_11m_224",
    "mobilevit_s",
    "hiera_tiny_224",
    "caformer_s18",
    "pit_s_224",
]
DECODERS = [
    "qwen2",
    "qwen3",
    "phi",
    "phi3",
    "gemma3_text",
    "gpt_neox",
    "opt",
    "olmo2",
    "starcoder2",
    "stablelm",
    "smollm3",
    "glm",
    "gpt_bigcode",
]
ENCODERS = ["roberta", "electra", "albert", "distilbert", "modernbert"]
TRANSLATORS = ["bart", "marian", "mt5", "pegasus"]
LISTENERS = ["wav2vec2", "hubert", "data2vec-audio"]


class Draw(NamedTuple):
    """How a model is run."""

    rng: random.Random
    batch: int
    budget: Budget

    def length(self, longest: int = 1 << 30) -> int:
        return round(math.exp(self.rng.uniform(math.log(17), math.log(min(longest, self.budget.longest)))))

    def tokens(self, length: int) -> Tensor:
        return torch.zeros(self.batch, length, dtype=torch.long)


@functools.cache
def build(name: str) -> Any:
    if timm.is_model(name):
        return timm.create_model(name).eval()
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name)).eval()


def see(model: Any, draw: Draw) -> None:
    size = model.pretrained_cfg["input_size"][1:]
    if model.pretrained_cfg["architecture"] in CONVOLUTIONAL:
        size = draw.rng.choice([size, size, (160, 160), (299, 299), (384, 384), (480, 640)])
    model(torch.empty(draw.batch, 3, *size))


def generate(model: Any, draw: Draw) -> None:
    """Reads a prompt, and then one token or several."""
    cache = model(draw.tokens(draw.length(model.config.max_position_embeddings - 128)), use_cache=True).past_key_values
    model(draw.tokens(draw.rng.choice([1, 1, 1, 5, 100])), cache=cache)


def read(model: Any, draw: Draw) -> None:
    model(draw.tokens(draw.length(model.config.max_position_embeddings - 2)))


def translate(model: Any, draw: Draw) -> None:
    model(draw.tokens(draw.length(512)), decoder_input_ids=draw.tokens(draw.length(256)))


def listen(model: Any, draw: Draw) -> None:
    model(torch.empty(draw.batch, 320 * draw.length(1500) + 80))


def code_sound(model: Any, draw: Draw) -> None:
    model.decoder(model.encoder(torch.empty(draw.batch, 1, 320 * draw.length(750))))


Run = Callable[[Any, Draw], None]
_TEXT: list[tuple[list[str], Run]] = [(DECODERS, generate)] * 3 + [(ENCODERS, read), (TRANSLATORS, translate)]
SOURCES: dict[str, list[tuple[list[str], Run]]] = {
    "sdpa": [*_TEXT, (VISION_TRANSFORMERS, see), (VISION_TRANSFORMERS, see), (LISTENERS, listen)],
    "linear": [*_TEXT, (VISION_TRANSFORMERS, see), (VISION_TRANSFORMERS, see), (LISTENERS, listen)],
    "conv": [(CONVOLUTIONAL, see)] * 7 + [(VISION_TRANSFORMERS, see), (LISTENERS, listen), (["dac"], code_sound)],
}


def attention(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Fields | None:
    if q.dim() != 4:
        return None
    mask = "causal" if options.get("is_causal") else "none"
    if attn_mask is not None and attn_mask.is_floating_point() and attn_mask.shape[-3] > 1:
        mask = "bias"
    fields: Fields = {"batch": len(q), "heads": q.shape[1], "kv_heads": k.shape[1], "q_len": q.shape[2]}
    fields |= {"kv_len": k.shape[2], "head_dim": q.shape[3], "v_dim": v.shape[3], "mask": mask}
    return fields | {"layout": "bshd" if k.stride(2) > k.stride(1) else "bhsd"}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Fields:
    return {"m": x.numel() // x.shape[-1], "n": len(weight), "k": x.shape[-1], "bias": bias is not None, "post": []}


def convolution(transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Fields | None:
    """Leaves out what a workload cannot say: a geometry that differs between the dimensions."""
    stride, padding, dilation, groups = (rest[0], rest[1], rest[4], rest[3]) if transposed else rest
    geometry = {"kernel": weight.shape[2:], "stride": stride, "padding": padding, "dilation": dilation}
    values = {key: {value} if isinstance(value, int) else set(value) for key, value in geometry.items()}
    if any(len(value) > 1 for value in values.values()):
        return None
    outputs = weight.shape[1] * groups if transposed else len(weight)
    fields: Fields = {"batch": len(x), "in_channels": x.shape[1], "out_channels": outputs, "size": list(x.shape[2:])}
    fields |= {key: value.pop() for key, value in values.items()}
    return fields | {"groups": groups, "transposed": transposed, "bias": bias is not None, "post": []}


class Recorder(TorchFunctionMode):
    """Keeps the distinct calls of one operation that fit the budget."""

    def __init__(self, op: str, budget: Budget) -> None:
        super().__init__()
        self.op, self.budget = op, budget
        self.layers: list[Fields] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__:  # Models ask whether a mask is all true, and meta tensors have no values.
            return True
        result, name, fields = func(*args, **kwargs or {}), func.__name__, None
        if self.op == "sdpa" and name == "scaled_dot_product_attention":
            fields, operations = attention(*args, **kwargs or {}), 4 * result.numel() * args[1].shape[-2]
        elif self.op == "linear" and name == "linear":
            fields, operations = linear(*args, **kwargs or {}), 2 * result.numel() * args[0].shape[-1]
        elif self.op == "conv" and name.startswith("conv") and len(args) > 6:
            transposed = "transpose" in name
            fields = convolution(transposed, *args)
            operations = 2 * (args[0] if transposed else result).numel() * args[1][0].numel()
        if fields and fields not in self.layers and operations <= self.budget.operations:
            elements = sum(t.numel() for t in (result, *args) if isinstance(t, Tensor))
            if elements <= self.budget.elements:
                self.layers.append(fields)
        return result


def mask_of(fields: Fields, config: Any, run: Run, draw: Draw) -> Fields:
    """The meta device has no values, so the masks that depend on them are taken from how the model is used."""
    q_len, kv_len, window = fields["q_len"], fields["kv_len"], getattr(config, "sliding_window", None)
    padded = draw.batch > 1 and run is not see and draw.rng.random() < 0.6
    if run is not generate:
        return {"mask": "padding"} if padded and fields["mask"] == "none" else {}
    grouped = {"kv_heads": getattr(config, "num_key_value_heads", fields["kv_heads"])}
    if q_len == 1:
        return grouped | {"mask": "padding" if padded else "none"}
    if q_len < kv_len:
        return grouped | {"mask": "causal_bottom_right"}
    if window and window < kv_len:
        return grouped | {"mask": "window", "window": window}
    documents = {"mask": "documents", "documents": 5} if draw.rng.random() < 0.25 else {}
    return grouped | {"mask": "causal", "layout": "bshd"} | documents


def draw_case(op: str, device: str, backward: bool, rng: random.Random) -> Fields | None:
    """Returns None if the model that it tries has no layer that fits."""
    budget = BUDGETS[device]
    names, run = rng.choice(SOURCES[op])
    name, draw = rng.choice(names), Draw(rng, rng.choice(budget.batches), budget)
    model = build(name)
    with Recorder(op, budget._replace(operations=budget.operations / (3 if backward else 1))) as recorder:
        run(model, draw)
    # Nobody trains on a step of decoding.
    layers = recorder.layers[:1] if backward and run is generate and op == "sdpa" else recorder.layers
    if not layers:
        return None
    fields: Fields = {"op": op, "dtype": rng.choice(budget.dtypes)} | rng.choice(layers)
    if op == "sdpa":
        fields |= mask_of(fields, getattr(model, "config", None), run, draw)
        if backward and run is generate and fields["q_len"] < fields["kv_len"]:
            return None
    if op == "conv":
        fields["layout"] = "channels_last" if len(fields["size"]) > 1 and rng.random() < 0.5 else "channels_first"
        fields |= {"math": "tf32"} if device == "gpu" and fields["dtype"] == "f32" else {}
    family = {"sdpa": "attention"}.get(op, op) + ("-backward" if backward else "")
    return {"name": name.split("_")[0], "family": family} | fields | {"backward": backward}


def main(device: str, seed: str = "0") -> None:
    rng, names = random.Random(int(seed)), Counter[str]()
    for op, count in BUDGETS[device].counts.items():
        for index in range(count):
            while not (case := draw_case(op, device, index >= count * 3 // 4, rng)):
                pass
            name = f"{case['name']}-{op}"
            names[name] += 1
            print(json.dumps(case | {"name": f"{name}-{names[name]}"}), flush=True)


if __name__ == "__main__":
    with torch.device("meta"), torch.no_grad():
        main(*sys.argv[1:])
