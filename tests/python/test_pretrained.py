"""Pretrained models give stock PyTorch's predictions, with every operation served."""

import pytest
import torch
import transformers
from dropin import served

import fusium.torch

pytestmark = pytest.mark.slow


def compare(call, operations, *, shown=lambda result: result):
    with torch.no_grad():
        expected = call()
        with fusium.torch.enabled(strict=True):
            result = call()
    assert shown(result) == shown(expected)
    assert served().keys() == operations
    return result, expected


def top_five(logits):
    return logits.topk(5).indices.tolist()


def pictures():
    """Smooth random colours."""
    return torch.nn.functional.interpolate(torch.randn(2, 3, 7, 7), size=224, mode="bicubic")


def test_bert():
    name = "google-bert/bert-base-uncased"
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.BertForMaskedLM.from_pretrained(name),
    )
    texts = ["The capital of France is [MASK].", "After a long day of work in the garden, she drank a cup of [MASK]."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    blanks = inputs.input_ids == tokenizer.mask_token_id
    logits, _ = compare(lambda: model(**inputs).logits[blanks], {"sdpa", "linear"}, shown=top_five)
    assert tokenizer.decode(logits[0].argmax()) == "paris"


@pytest.mark.parametrize(
    ("name", "kind", "prompt"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM", "Alan Turing theorized that computers would one day become"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "translate English to German: The house is wonderful."),
    ],
)
def test_generated_text(name, kind, prompt):
    model = getattr(transformers, kind).from_pretrained(name)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    compare(lambda: model.generate(**inputs, max_new_tokens=20, do_sample=False).tolist(), {"sdpa", "linear"})


def test_whisper():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    seconds = torch.arange(48000) / 16000
    sound = (2 * torch.pi * (200 + 100 * seconds) * seconds).sin() * (6 * seconds).sin()
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    compare(lambda: model.generate(**features, max_new_tokens=10).tolist(), {"sdpa", "linear", "conv"})


def test_vit():
    model, images = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"), pictures()
    logits = compare(lambda: model(images).logits, {"sdpa", "linear", "conv"}, shown=top_five)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_resnet(compiled):
    import timm  # noqa: PLC0415 (only the slow tests need it)

    model, images = timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), pictures()
    run = torch.compile(fusium.torch.freeze(model), fullgraph=True) if compiled else model
    logits = compare(lambda: run(images), {"linear", "conv"}, shown=top_five)
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-3)
