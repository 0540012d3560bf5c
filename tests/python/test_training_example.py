import runpy
from pathlib import Path

import pytest

import fusium.torch


@pytest.mark.parametrize(("model", "attention_calls"), [("transformer", 200), ("convnet", 0)])
def test_a_model_learns_as_it_does_on_stock_pytorch(device, capsys, model, attention_calls):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))["main"]
    assert main([model, "--device", device]) == 0
    first, *_, last = (float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:-1])
    assert last < first / 10
    assert fusium.torch.stats().served.total() == attention_calls
