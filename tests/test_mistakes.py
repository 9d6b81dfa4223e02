"""An ordinary mistake gets a message in the user's own terms, in Python and on the command line."""

import inspect
import re

import pytest
import torch

import lch_lens as lch
from lch_lens import Span, circuits, plots
from lch_lens.cli import main
from lch_lens.cli.messages import with_flags
from tests import zoo


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, s: lch.neuron_attribution(m, "a cat", layer=1), "Did you mean layers=?"),
        (lambda m, s: lch.group_attribution(m, "a cat", {"a": [(0, 1)]}, n_sample=2), "Did you mean n_samples=?"),
        (lambda m, s: lch.run_with_centroid_cache(m, "a cat", name_filter="x"), "Did you mean names_filter=?"),
        (lambda m, s: circuits.find(m, circuits.Task("a cat", toward=3), unit="heads"), "Did you mean units=?"),
        (lambda m, s: lch.neuron_attribution(m, "a cat", position=1), "Did you mean pos=?"),
        (lambda m, s: lch.compute_centroids(m, "a cat", Span(), end_position=1), "Did you mean end_pos=?"),
        (lambda m, s: lch.open_data(["a"], colum="text"), "Did you mean column=?"),
        (lambda m, s: lch.neuron_attribution(m, ["a"], column="text"), "Pass lch.open_data(data, column=...)"),
        (lambda m, s: lch.neuron_attribution(m, "a cat", prepend_bos="False"), "would count as True"),
        (lambda m, s: lch.extract(m, ["a"], Span.mlp(0), "/dev/null", overwrite="no"), "would count as True"),
        (lambda m, s: lch.compute_centroids(m, "a cat", Span.mlp(0), attention_mask=[1, 1]), "takes a tensor"),
        (lambda m, s: lch.compute_centroids(m, ("a", "an"), Span.mlp(0)), "input= is of the wrong kind"),
        (lambda m, s: s.top(layers=1), "Did you mean layer=?"),
        (lambda m, s: lch.intervene(m, "a cat", result=None), "third argument is a sweep"),
        (lambda m, s: lch.intervene(m, "a cat"), "missing a required argument: 'result'"),
        (lambda m, s: plots.write_sweep_page(s, "a.html"), "path= is of the wrong kind"),
        (lambda m, s: plots.layer_scatter(1, s), "result= is of the wrong kind"),
        (lambda m, s: lch.neuron_attribution(m, "a cat", radius="big"), "radius= is of the wrong kind"),
        (lambda m, s: lch.neuron_attribution(m, "a cat", readout=lambda z: z[:, -1, 20]), "written for logits"),
    ],
)
def test_a_mistake_is_named(call, message):
    model = zoo.shared("lens")
    with pytest.raises(lch.CentroidError, match=re.escape(message)):
        call(model, lch.neuron_attribution(model, "a cat", radius=0))


@pytest.mark.parametrize("wrong", [None, 3, "a cat", torch.ones(2)], ids=repr)
@pytest.mark.parametrize("module", [lch, circuits, lch.sae, lch.probes, lch.geometry, plots], ids=lambda m: m.__name__)
def test_no_function_answers_a_wrong_kind_of_argument_with_a_raw_exception(module, wrong, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raw = {}
    for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
        needed = [
            p
            for p in inspect.signature(function).parameters.values()
            if p.default is p.empty and p.kind < p.VAR_POSITIONAL
        ]
        try:
            getattr(function(*[wrong] * len(needed)), "__enter__", lambda: None)()
        except lch.CentroidError:
            continue
        except Exception as error:  # noqa: BLE001  Any other error is what this test looks for.
            raw[function.__name__] = repr(error)
    assert raw == {}


def test_a_fault_of_the_users_own_is_left_as_it_is():
    model = zoo.load("module")
    model.transformer.h[0].register_forward_hook(lambda *_: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        lch.compute_centroids(model, zoo.placed(zoo.tokens()), Span.mlp(1))


def test_a_warning_points_at_the_users_line():
    with pytest.warns(UserWarning, match="own next token") as caught:
        lch.neuron_attribution(zoo.shared("lens"), "a cat sat", pos=0, toward=3, radius=0)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Start again with overwrite=True (--overwrite).", "Start again with --overwrite."),
        ('Pass method="exact", or radius=0.', "Pass --method exact, or --radius 0."),
        ("radius must be finite.", "--radius must be finite."),
        ("Lower n_samples.", "Lower --n-samples."),
        ("Pass span=Span(), or a readout=.", "Pass --span .., or a readout= (in Python)."),
        ("Span.blocks(4, 8) has a radius.", "blocks:4-8 has a radius."),
        ("toward='radius=0 isn't' is 3 tokens.", "--toward 'radius=0 isn't' is 3 tokens."),
    ],
)
def test_messages_name_flags(message, expected):
    flags = ["--overwrite", "--method", "--radius", "--n-samples", "--span", "--toward"]
    assert with_flags(message, flags) == expected


def test_the_command_names_flags(capsys):
    assert main(["sweep", zoo.checkpoint("gpt2"), "a cat", "--versus", " a"]) == 1
    assert "--versus needs --toward" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["sweep", "gpt2", "a cat", "--radios", "0"])
    assert "Did you mean --radius?" in capsys.readouterr().err
