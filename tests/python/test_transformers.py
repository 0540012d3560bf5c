"""Small random models with attn_implementation="fusium", against the same weights with eager attention."""

import copy
import inspect
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, masking_utils

import fusium
from fusium import _native
from fusium.transformers import QuantizedCache
from fusium.transformers._patterns import Pattern, make_pattern

LENGTH, WINDOW = 40, 8
SIZES = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "gemma2": GROUPED | {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gpt_oss": GROUPED | {"sliding_window": WINDOW, "num_local_experts": 1, "num_experts_per_tok": 1},
}
OTHERS = {"modernbert": {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2}, "t5": {"d_kv": 32}}
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
GREEDY = {"max_new_tokens": 12, "do_sample": False, "disable_compile": True}


def models(kind, device, auto=AutoModelForCausalLM, **changes):
    """Returns the model on Fusium, and on eager attention."""
    config = AutoConfig.for_model(kind, **SIZES | (DECODERS | OTHERS).get(kind, {}) | changes)
    made = []
    for implementation in ("fusium", "eager"):
        torch.manual_seed(0)
        made.append(
            auto.from_config(copy.deepcopy(config), attn_implementation=implementation, experts_implementation="eager")
            .to(device)
            .eval()
        )
    return made


def padded(device, side):
    lengths = torch.tensor([[LENGTH], [LENGTH // 3], [LENGTH - 1]])
    mask = torch.arange(LENGTH) < lengths
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(1, 97, mask.shape).to(device), "attention_mask": mask.long().to(device)}


def packed(device):
    positions = [torch.cat([torch.arange(n) for n in row]) for row in ((17, 1, 22), (3, 37))]
    inputs = {"input_ids": torch.randint(1, 97, (2, LENGTH)), "position_ids": torch.stack(positions)}
    return {name: tensor.to(device) for name, tensor in inputs.items()} | {"use_cache": False}


@pytest.fixture
def calls(monkeypatch):
    """The arrays of each call that Fusium serves."""
    recorded, sdpa = [], _native.sdpa
    monkeypatch.setattr(
        _native, "sdpa", lambda host, arrays, *rest: recorded.append(arrays) or sdpa(host, arrays, *rest)
    )
    return recorded


def assert_lean(calls, kv_heads=2):
    """Fusium served, with no mask that has rows and no repeated head."""
    assert calls
    for arrays in calls:
        assert arrays["k"].shape[-3] == arrays["v"].shape[-3] == kv_heads
        assert "mask" not in arrays or arrays["mask"].shape[-2] == 1


def assert_close(actual, expected):
    assert (actual - expected).norm() <= 1e-4 * expected.norm()


def assert_trains_alike(ours, eager, inputs):
    real = inputs.get("attention_mask", inputs["input_ids"]) != 0
    results = []
    for model in (ours, eager):
        output = model(**inputs)[0][real]
        (output * torch.arange(output.numel(), device=output.device).view_as(output).sin()).sum().backward()
        results.append([output, *(p.grad for p in model.parameters() if p.grad is not None)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("batch", ["left", "right", "packed"])
def test_outputs_and_gradients_are_eager_attentions(device, calls, kind, batch):
    ours, eager = models(kind, device)
    inputs = packed(device) if batch == "packed" else padded(device, batch)
    if kind == "gpt_oss" and batch == "packed":  # It does not look for packing, so its caller states it.
        offsets = torch.tensor([0, 17, 18, LENGTH], device=device)
        ids = inputs["input_ids"][:1]
        output = ours(ids, position_ids=inputs["position_ids"][:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
        assert_close(output.logits, torch.cat([eager(part).logits for part in ids.split([17, 1, 22], 1)], 1))
    else:
        assert_trains_alike(ours, eager, inputs)
    assert_lean(calls)
    assert all(("q_offsets" in arrays) == (batch == "packed") for arrays in calls)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eager_attentions_scores(device, calls, kind, cache):
    inputs = padded(device, "left") | {"output_logits": True, "return_dict_in_generate": True}
    ours, eager = (model.generate(**inputs, **GREEDY, cache_implementation=cache) for model in models(kind, device))
    assert_close(torch.stack(ours.logits), torch.stack(eager.logits))
    assert_lean(calls)


def test_an_encoder_takes_padding_and_a_two_sided_window(device, calls):
    assert_trains_alike(*models("modernbert", device, AutoModel), padded(device, "right"))
    assert_lean(calls, kv_heads=4)


def test_a_position_bias_joins_the_padding_and_is_trained(device, calls):
    inputs = padded(device, "right")
    assert_trains_alike(*models("t5", device, AutoModel), inputs | {"decoder_input_ids": inputs["input_ids"]})
    assert calls


def test_a_model_that_computes_its_own_attention_gets_a_dense_mask(calls):
    assert_trains_alike(*models("bloom", "cpu"), padded("cpu", "left"))
    assert not calls


def test_what_no_option_expresses_becomes_a_dense_mask():
    causal = masking_utils.causal_mask_function
    functions = [
        masking_utils.chunked_causal_mask_function(4, torch.tensor([1])),
        masking_utils.or_masks(causal, masking_utils.blockwise_overlay(torch.zeros(1, 9))),
        masking_utils.and_masks(causal, lambda batch, head, row, key: key != 2),
        masking_utils.and_masks(masking_utils.sliding_window_overlay(2), masking_utils.sliding_window_overlay(5)),
    ]
    for function in functions:
        request = {"batch_size": 1, "q_length": 9, "kv_length": 9, "mask_function": function}
        assert torch.equal(make_pattern(**request), masking_utils.eager_mask(**request))
        assert not isinstance(make_pattern(**request), Pattern)


def test_a_callers_dense_mask_is_used():
    mask = torch.zeros(1, 1, LENGTH, LENGTH).masked_fill(torch.rand(LENGTH, LENGTH) < 0.5, -torch.inf)
    ids = torch.randint(1, 97, (1, LENGTH))
    assert_close(*(model(ids, attention_mask=mask).logits for model in models("llama", "cpu")))


def test_autocast_dropout_and_checkpointing(device, calls):
    gradients = []
    for checkpointed in (False, True):
        model = models("llama", device, attention_dropout=0.5)[0].train()
        if checkpointed:
            model.gradient_checkpointing_enable()
        inputs = padded(device, "right")
        with torch.autocast(device, torch.bfloat16):
            loss = model(**inputs, labels=inputs["input_ids"]).loss
        loss.backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.weight.grad)
    assert_close(*gradients)
    assert len(calls) == 6
    assert all(arrays["q"].dtype == torch.bfloat16 and "seed" in arrays for arrays in calls)


@pytest.mark.parametrize("batch", ["right", "packed"])
def test_a_compiled_model_trains_without_a_dense_mask(calls, batch):
    ours, eager = models("mistral", "cpu", num_hidden_layers=1)
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=batch != "packed")
    assert_trains_alike(ours, eager, packed("cpu") if batch == "packed" else padded("cpu", batch))
    assert_lean(calls)


def test_an_unknown_kind_of_attention_is_refused():
    attend, q = transformers.AttentionInterface()["fusium"], torch.ones(1, 1, 4, 8)
    with pytest.raises(fusium.Error, match="Identity uses sparse attention"):
        attend(torch.nn.Identity(), q, q, q, None, indices=torch.zeros(1, 4, 2))


class RoundedCache(transformers.DynamicCache):
    """A plain cache of the numbers that a quantized one stands for."""

    def __init__(self, config, *form):
        super().__init__(config=config)
        self.form = form

    def update(self, keys, values, layer, *_, **__):
        first = self.get_seq_length(layer) == 0
        rounded = super().update(*(fusium.quantize(x, *self.form).dequantize() for x in (keys, values)), layer)
        return (keys, values) if first else rounded


@pytest.mark.parametrize(
    ("kind", "form", "how"),
    [
        ("llama", ("u8", "token"), {"max_new_tokens": 40}),
        ("gemma2", ("u4", 16), {"max_new_tokens": 40}),
        ("gpt_oss", ("u8", "token"), {"num_beams": 3}),
        ("mistral", ("u8", "token"), {"prompt_lookup_num_tokens": 3}),
    ],
    ids=["growing", "sliding", "beams", "speculating"],
)
def test_a_quantized_cache_generates_as_its_numbers_do(device, calls, kind, form, how):
    model = models(kind, device)[0]
    inputs = padded(device, "left")
    if "prompt_lookup_num_tokens" in how:
        inputs = {"input_ids": inputs["input_ids"][:1] % 5 + 1}
    inputs |= GREEDY | how | {"output_logits": True, "return_dict_in_generate": True}
    cache = QuantizedCache(model.config, form[0], group=form[1])
    ours = model.generate(**inputs, **{CACHE: cache})
    assert all("k.scales" in arrays and "v.scales" in arrays for arrays in calls[2:])
    assert_lean(calls[2:])
    plain = model.generate(**inputs, **{CACHE: RoundedCache(model.config, *form)})
    # A number that the two round differently moves by a whole step, so a few rows may differ.
    errors = (torch.stack(ours.logits) - torch.stack(plain.logits)).norm(dim=-1) / torch.stack(plain.logits).norm(
        dim=-1
    )
    assert errors.quantile(0.75) < 1e-3
    assert cache.get_seq_length() == ours.sequences.shape[1] - 1


@torch.no_grad()
def test_a_quantized_cache_is_small_and_a_window_bounds_it():
    ids = torch.randint(1, 97, (1, 400))
    sizes = {}
    for kind in ("llama", "mistral"):
        model = models(kind, "cpu")[0]
        cache = QuantizedCache(model.config, "u4")
        model(ids, **{CACHE: cache})
        sizes[kind] = cache.nbytes // (2 * 2 * 2 * (16 + 4 + 1))  # Layers, K and V, heads; data, scale and zero point.
    assert sizes == {"llama": 400 + 400 // 8, "mistral": WINDOW - 1 + 32}
    with pytest.raises(fusium.Error, match="have left the window"):
        cache.crop(-1)


def test_a_quantized_cache_names_what_it_cannot_do():
    ours, eager = models("llama", "cpu")
    with pytest.raises(fusium.Error, match="attn_implementation is 'eager'"):
        QuantizedCache(eager.config)
    with pytest.raises(fusium.Error, match="group is 'channel'"):
        QuantizedCache(ours.config, group="channel")
    with pytest.raises(fusium.Error, match="needs a gradient"):
        ours(torch.ones(1, 4).long(), **{CACHE: QuantizedCache(ours.config)})


@pytest.mark.parametrize(("kind", "use"), [("bloom", "reshape"), ("diffllama", "chunk")])
def test_a_model_that_computes_with_a_quantized_cache_is_told_so(kind, use):
    model = models(kind, "cpu")[0]
    with pytest.raises(fusium.Error, match=rf"computes with its cached keys or values \({use}\)"):
        model.generate(**padded("cpu", "left"), **GREEDY, **{CACHE: QuantizedCache(model.config)})


@pytest.mark.slow
def test_a_pretrained_model_keeps_its_perplexity_with_an_8_bit_cache(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quantized_cache.py"))
    example["main"](["--pieces", "1", "--tokens", "256", "--device", "cpu"])
    plain, u8, *_ = ([float(word) for word in line.split()[-2:]] for line in capsys.readouterr().out.splitlines()[1:])
    assert u8[0] < plain[0] / 3
    assert u8[1] == pytest.approx(plain[1], rel=0.01)
