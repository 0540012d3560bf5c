"""The manual's samples run, its commands parse, and its links lead somewhere."""

import inspect
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

import fusium
from fusium.__main__ import _parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "bench" / "workloads" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=lambda page: page.name)


def run_python(page):
    """A page's samples build on each other."""
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)
    return names


@pages_with("python")
def test_python_samples_run(page, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}

    def tiny_model(_name, **options):
        config = transformers.LlamaConfig(vocab_size=64, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config, **options)

    def tokenizer(_name):
        return lambda text, **_: {"input_ids": torch.tensor([[ord(letter) % 64 for letter in text]])}

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", tiny_model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", tokenizer)
    assert "fusium" in run_python(page) or page.name == "transformers.md"


@pytest.mark.slow
def test_the_sample_of_transformers_runs_on_its_model():
    names = run_python(ROOT / "docs" / "transformers.md")
    assert "Paris" in transformers.AutoTokenizer.from_pretrained(names["name"]).decode(names["ids"][0])


def test_the_listed_signatures_are_the_functions():
    (listing,) = blocks(ROOT / "docs" / "python.md", "text")
    entries = re.findall(r"^fusium\.(\w+)(\(.*?\))(?:  #[^\n]*)?$", listing, re.DOTALL | re.MULTILINE)
    assert len(entries) == listing.count("fusium.")
    for name, parameters in entries:
        actual = inspect.signature(getattr(fusium, name)).parameters.values()
        listed = inspect.signature(eval(f"lambda {' '.join(parameters[1:-1].split())}: 0")).parameters.values()
        assert list(listed) == [parameter.replace(annotation=parameter.empty) for parameter in actual], name


@pages_with("cpp")
def test_cpp_samples_run(page, tmp_path):
    """Each stands alone, and has a graph that must build."""
    scopes = "".join(f"{{\n{block}(void)graph.build(fusium::Device::cpu());\n}}\n" for block in blocks(page, "cpp"))
    source, program, library = tmp_path / "samples.cpp", tmp_path / "samples", ROOT / "build"
    source.write_text(f"#include <fusium/fusium.hpp>\n#include <vector>\nint main() {{\n{scopes}}}\n")
    flags = "-std=c++20", f"-I{ROOT / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}", "-lfusium"
    for command in ([os.environ.get("CXX", "c++"), source, "-o", program, *flags], [program]):
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr


@pages_with("sh")
def test_commands_parse(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        words = [word for word in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", word)]
        if words[:1] == ["fusium"]:
            _parser().parse_args(words[1:])
        if words[:1] == ["make"]:
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        assert [word for word in words if word.startswith("bench/") and not (ROOT / word).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"(?<!!)\[[^]]*\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], anchor
