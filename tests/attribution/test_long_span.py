from contextlib import nullcontext
from dataclasses import replace
from itertools import count

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from lch_lens.attribution import long_span, span_pass
from tests import oracle, zoo
from tests.attribution import brute
from tests.settings import DEVICE, assert_close, error_of

SOME = [(layer, neuron) for layer in (1, 2) for neuron in range(0, zoo.D_MLP, 13)]
TOKENS = zoo.tokens(1)
SPAN = Span.blocks(1, 2)


def model_of(host="lens", name="gpt2"):
    return zoo.shared(host, name, torch.float32)


def sweep(model, input=TOKENS, **options):
    input = zoo.placed(input, torch.float32) if isinstance(input, torch.Tensor) else input
    return lch.neuron_attribution(model, input, **{"span": SPAN, "radius": 0, "method": "exact"} | options)


def assert_matches(result, expected):
    assert_close(brute.picked(result, SOME), expected.mean(dim=0), torch.float32)
    assert result.to_frame()["exact"].all()


@pytest.mark.parametrize("pos", [-1, 2])
@pytest.mark.parametrize(
    ("host", "name"),
    [
        *(("module", name) for name in [name for name in brute.NEURONS if name in zoo.ARCHITECTURES]),
        *(
            ("bridge", name)
            for name in [name for name in brute.NEURONS if name in zoo.ARCHITECTURES]
            if name != "dinov2"
        ),
        *(("hooked", name) for name in ("gpt2", "llama", "neox", "bloom")),
    ],
)
def test_exact_scores_are_brute_forces(host, name, pos):
    input, options = zoo.example(name)[:1], {"pos": pos, "radius": 1, "n_samples": 2}
    assert_matches(
        sweep(model_of(host, name), input, **options), brute.of(name, input, ("blocks", 1, 2), SOME, **options)
    )


@pytest.mark.parametrize("name", ["gpt2", "llama", "neox", "gemma2", "gptj", "opt"])
@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_a_causal_model_runs_one_token_for_each_removal(host, name, monkeypatch):
    if host == "bridge":
        zoo.require_lens(4)
    if (host, name) == ("module", "gpt2") and zoo.IS_TRANSFORMERS_4:
        pytest.skip("its cache is tuples, which can't be lent")
    replays, make = [], span_pass.cheapest_replay
    monkeypatch.setattr(span_pass, "cheapest_replay", lambda *args: replays.append(make(*args)) or replays[-1])
    sweep(model_of(host, name))
    result = sweep(model_of(host, name), pos=2, end_pos=2)
    assert [replay.v.shape[1] for replay in replays] == [1, 1]
    expected = brute.of(name, TOKENS, ("blocks", 1, 2), SOME, pos=2, scalar=lambda end: end.view(5, -1)[2].sum())
    assert_matches(result, expected)


@pytest.mark.parametrize("host", ["bridge", "hooked"])
def test_a_span_between_hook_names_to_the_logits(host):
    sets = [[(brute.path_of("gpt2", layer), neuron)] for layer, neuron in SOME]
    expected = brute.scores(
        oracle.model("gpt2"), TOKENS, ("transformer.h.1.attn.c_proj", ""), sets, start_side="output"
    )
    result = sweep(model_of(host), span=Span("blocks.1.hook_resid_mid"))
    assert list(result) == [1, 2]
    assert_matches(result, expected)


def test_a_relu_network_from_input_to_output():
    model, x = zoo.relu_net(inplace=True), zoo.noise(3, 6)
    sets = [[(path, neuron)] for path, width in (("2", 12), ("4", 10)) for neuron in range(width)]
    options = {"radius": 0.5, "n_samples": 2}
    expected = torch.cat([brute.scores(oracle.in_float64(model), row[None], ("", ""), sets, **options) for row in x])
    result = sweep(zoo.placed(model, torch.float32), x, span=Span(), **options)
    assert_close(torch.cat(list(result.values())), expected.mean(dim=0), torch.float32)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_prompts_in_small_batches(side, monkeypatch):
    monkeypatch.setitem(long_span._ACTIVATIONS_AT_ONCE, "cpu", 5000)
    model = zoo.load("lens", dtype=torch.float32)
    model.tokenizer.padding_side = side
    tokens = model.to_tokens(zoo.PROMPTS).cpu()
    real = torch.arange(tokens.shape[1]) < torch.tensor([len(model.to_str_tokens(p)) for p in zoo.PROMPTS])[:, None]
    real = real.flip(1) if side == "left" else real
    alone = [brute.of("gpt2", row[mask][None], ("blocks", 1, 2), SOME) for row, mask in zip(tokens, real, strict=True)]
    assert_matches(sweep(model, tokens, attention_mask=zoo.placed(real.long()), batch_size=2), torch.cat(alone))
    assert_matches(sweep(model, zoo.PROMPTS), torch.cat(alone))


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_users_hook_that_names_a_position(mode):
    def halve(tensor, hook=None):
        return tensor * torch.tensor([1, 1, 1, 0.1, 0.5]).to(tensor)[:, None]

    plain = oracle.in_float64(zoo.plain("gpt2"))
    plain.transformer.h[1].mlp.register_forward_hook(lambda _, __, output: halve(output))
    sets = [[(brute.path_of("gpt2", layer), neuron)] for layer, neuron in SOME]
    with model_of().hooks([("blocks.1.hook_mlp_out", halve)]), mode():
        result = sweep(model_of(), TOKENS.clone())
    assert_matches(result, brute.scores(plain, TOKENS, oracle.paths("gpt2", "blocks", 1, 2), sets))


def test_a_hook_that_depends_on_the_batch_is_refused():
    def scale_rows(tensor, hook):
        return tensor * torch.arange(1, len(tensor) + 1).to(tensor)[:, None, None]

    with model_of().hooks([("blocks.1.hook_mlp_out", scale_rows)]), pytest.raises(lch.SpanError, match="batch"):
        sweep(model_of(), zoo.tokens(2))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_screen_converges_on_the_derivative(name):
    """A central difference in each neuron's factor, on the plain model."""
    plain, points, slopes = oracle.model(name), oracle.paths(name, "blocks", 1, 2), []
    for layer, neuron in SOME:
        sides = []
        for step in (0.01, -0.01):
            factor = torch.ones(5, zoo.D_MLP)
            factor[-1, neuron] += step
            module = plain.get_submodule(brute.path_of(name, layer))
            with module.register_forward_pre_hook(lambda _, args, factor=factor: args[0] * factor):
                sides.append(oracle.gradient(plain, TOKENS, *points)[0, -1])
        slopes.append((sides[0] - sides[1]).norm() / 0.02 / ((sides[0] + sides[1]) / 2).norm())
    result = lch.neuron_attribution(
        zoo.shared("lens", name), zoo.placed(TOKENS), span=SPAN, radius=0, method="screen", n_draws=4000
    )
    assert error_of(brute.picked(result, SOME), torch.stack(slopes)) < 0.08
    assert not result.to_frame()["exact"].any()


def test_the_screen_differentiates_fused_attention_twice():
    model = zoo.load("module", "llama", torch.float32)
    eager = sweep(model, method="screen")[1]
    model = zoo.load("sdpa", "llama", torch.float32)
    assert_close(sweep(model, method="screen")[1], eager, torch.float32)


@pytest.mark.parametrize("options", [{}, {"radius": 0.5, "n_samples": 3, "keep": "example", "batch_size": 2}])
def test_auto_gives_the_exact_top_and_says_which_scores_are_exact(options):
    exact = sweep(model_of(), zoo.PROMPTS, **options)
    auto = sweep(model_of(), zoo.PROMPTS, method="auto", n_exact=30, **options)
    table = auto.to_frame()
    assert table["exact"].sum() == 30
    assert auto.top(8)[["layer", "neuron"]].equals(exact.top(8)[["layer", "neuron"]])
    assert table["score"][table["exact"]].to_numpy() == pytest.approx(
        exact.to_frame()["score"][table["exact"]], rel=1e-3
    )
    if options:
        layer, neuron = auto.top(1).loc[0, ["layer", "neuron"]]
        assert auto.kept(layer)[neuron].to_numpy() == pytest.approx(exact.kept(layer)[neuron], rel=1e-3)


def test_what_cannot_be_right_is_refused():
    with pytest.raises(lch.CentroidError, match="half precision"):
        sweep(zoo.shared("lens", "gpt2", torch.bfloat16))
    with pytest.raises(lch.ProcessedWeightsError):
        sweep(model_of("processed bridge"))
    with pytest.raises(lch.CentroidError, match="twice"):
        sweep(model_of(), iter(zoo.PROMPTS), method="auto")


def test_auto_goes_on_until_the_top_is_exact_and_says_when_the_screen_misleads(monkeypatch):
    def inflated(*args, **options):
        for chunk in long_span.screened_chunks(*args, **options):
            yield replace(chunk, shifts=chunk.shifts * (3 + 30 * (torch.arange(128) % 3 == 0)).to(chunk.shifts))

    monkeypatch.setattr("lch_lens.attribution.sweep.screened_chunks", inflated)
    with pytest.warns(UserWarning, match="contradict the screen"):
        top = sweep(model_of(), method="auto", n_exact=15).top(5)
    assert top["exact"].all()
    assert top[["layer", "neuron"]].equals(sweep(model_of()).top(5)[["layer", "neuron"]])


def test_a_screen_that_rounding_swamps_gives_way_to_exact_scores_or_is_refused():
    def round_second_derivatives(_, __, output):
        """Keep only the sign of what a second backward pass brings here, as a badly conditioned span nearly does."""
        passes = count()
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient.sign() if next(passes) else gradient)

    model = zoo.load("module", "gpt2", torch.float32)
    model.transformer.h[1].mlp.register_forward_hook(round_second_derivatives)
    with pytest.raises(lch.CentroidError, match="rounding error"):
        sweep(model, method="screen")
    assert sweep(model, method="auto", n_exact=5).to_frame()["exact"].all()


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "span", "is_badly_conditioned"),
    [("EleutherAI/pythia-70m", Span.blocks(4, 5), True), ("gpt2", Span.blocks(11), False)],
)
def test_the_default_top_on_real_models_is_float64s(name, span, is_badly_conditioned):
    from transformer_lens.model_bridge import TransformerBridge

    model, prompt = TransformerBridge.boot_transformers(name, device=DEVICE), "The keys to the cabinet"
    found = sweep(model, prompt, span=span, method="auto")
    assert found.to_frame()["exact"].all() == is_badly_conditioned
    top = found.top(20)
    truth = sweep(TransformerBridge.boot_transformers(name, device=DEVICE, dtype=torch.float64), prompt, span=span).top(
        20
    )
    assert top["exact"].all()
    assert top[["layer", "neuron"]][:5].equals(truth[["layer", "neuron"]][:5])
    assert top["score"].to_numpy() == pytest.approx(truth["score"].to_numpy(), rel=0.03)


@pytest.mark.parametrize("keeps_a_graph", [False, True])
def test_a_kernel_without_a_second_derivative_is_refused(keeps_a_graph):
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: 1 * (gradient if keeps_a_graph else gradient.detach()))

    model = zoo.load("module", "llama", torch.float32)
    clean = sweep(model, method="screen")[1]
    model.model.layers[2].self_attn.o_proj.register_forward_pre_hook(lambda _, args: Kernel.apply(args[0]))
    assert_matches(sweep(model), brute.of("llama", TOKENS, ("blocks", 1, 2), SOME))
    if keeps_a_graph:
        assert_close(sweep(model, method="screen")[1], clean, torch.float32)
    else:
        with pytest.raises(lch.CentroidError, match="flash attention"):
            sweep(model, method="screen")


def test_tf32_is_off_for_the_call_and_on_again_after_it():
    model, seen = zoo.load("module", dtype=torch.float32), set()
    model.transformer.h[1].register_forward_hook(lambda *_: seen.add(torch.backends.cuda.matmul.allow_tf32))
    torch.set_float32_matmul_precision("high")
    try:
        assert_matches(sweep(model), brute.of("gpt2", TOKENS, ("blocks", 1, 2), SOME))
        assert (seen, torch.get_float32_matmul_precision()) == ({False}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")
