"""A flag that is left out means what the Python argument of that name means when it is left out."""

import inspect

import pytest
import torch

import lch_lens as lch
from lch_lens import versions
from lch_lens.cli import main
from lch_lens.cli.parsed import model_of
from lch_lens.models.pretrained.loading import load_model
from tests import zoo
from tests.cli.parsers import parser_of

FUNCTIONS = {
    "trace": lch.circuits.trace,
    "circuit": lch.circuits.find,
    "sweep": lch.neuron_attribution,
    "extract": lch.extract,
    "train-sae": lch.train_sae,
    "evaluate-sae": lch.sae.evaluate,
    "probe": lch.probes.compare,
    "saliency": lch.saliency_maps,
}


def as_list(default):
    """A flag that takes several words always gives a list, where Python also takes one word or a tuple."""
    return list(default) if isinstance(default, list | tuple) else [default]


@pytest.mark.parametrize("command", FUNCTIONS)
def test_each_flag_has_the_default_of_its_argument(command):
    parameters = inspect.signature(FUNCTIONS[command]).parameters
    optional = [action for action in parser_of(command)._actions if action.option_strings and not action.required]
    flags = {action.dest: as_list(action.default) for action in optional if action.dest in parameters}
    assert flags
    assert flags == {name: as_list(parameters[name].default) for name in flags}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("few_steps")
def test_the_circuit_command_finds_the_circuit_that_python_finds(tmp_path):
    """The table has more pairs than any limit that the command might set for itself."""
    prompts = [f"{first} {second} {third}" for first in zoo.WORDS for second in zoo.WORDS for third in ("a", "an")]
    task = lch.circuits.Task(prompts, [f"{prompt[: prompt.rindex(' ')]} on" for prompt in prompts], " cat", " dog")
    task.to_frame().to_csv(tmp_path / "pairs.csv", index=False)
    words = [zoo.checkpoint("gpt2"), tmp_path / "pairs.csv", "--save", tmp_path / "circuit", "--device", "cpu"]
    assert main(["circuit", *map(str, words)]) == 0

    model = load_model(zoo.checkpoint("gpt2"), revision=None, device="cpu", dtype="float32")
    expected = lch.circuits.find(model, task)
    circuit = lch.circuits.Circuit.load(tmp_path / "circuit")
    assert circuit.report.n_examples == expected.report.n_examples
    assert circuit.to_frame()[["kind", "layer", "index"]].equals(expected.to_frame()[["kind", "layer", "index"]])


@pytest.mark.parametrize(
    ("saved", "flags", "expected"),
    [
        (torch.bfloat16, "--device meta", torch.bfloat16),
        (torch.float32, "--device meta", torch.float32),
        (torch.bfloat16, "--device meta --dtype float32", torch.float32),
        (torch.bfloat16, "--device cpu", torch.float32),
    ],
)
def test_a_checkpoint_keeps_its_dtype_except_on_a_cpu(saved, flags, expected, tmp_path, monkeypatch):
    """The meta device stands for a GPU. It holds no values, which TransformerLens would need."""
    monkeypatch.setattr(versions, "bridge_class", lambda architecture: None)
    zoo.plain("gpt2").to(saved).save_pretrained(tmp_path)
    model = model_of(parser_of("trace").parse_args([str(tmp_path), "a prompt", *flags.split()]))
    assert {weight.dtype for weight in model.parameters()} == {expected}
