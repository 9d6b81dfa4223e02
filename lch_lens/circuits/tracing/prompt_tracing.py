"""`trace`: the graph of the units that one answer to one prompt needs.

The steps are: settle which token is explained (`traced_token`), choose and measure the nodes and edges
(`graph_tables`), and remove the whole graph beside random units (`node_ablation`).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.circuits.explaining.example_effects import heads_with_patterns
from lch_lens.circuits.explaining.promoted_tokens import SMALLEST_DIRECT_SHARE, promoted_tokens
from lch_lens.circuits.formats.stored_counterfactual import StoredCounterfactual
from lch_lens.circuits.formats.stored_prompt import StoredPrompt
from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.circuits.provenance import Provenance
from lch_lens.circuits.tracing.graph import Graph
from lch_lens.circuits.tracing.graph_tables import measured_graph, predicted_graph
from lch_lens.circuits.tracing.grouping.group_removal import GroupRemoval
from lch_lens.circuits.tracing.grouping.group_tables import with_groups
from lch_lens.circuits.tracing.images.image_regions import find_regions
from lch_lens.circuits.tracing.images.patch_tables import patch_table, place_names, region_table
from lch_lens.circuits.tracing.node_edges import LOGITS
from lch_lens.circuits.tracing.node_gradients import Node
from lch_lens.circuits.tracing.node_units import node_units_of
from lch_lens.circuits.tracing.removals.node_ablation import ablation_checks
from lch_lens.circuits.tracing.removals.token_swaps import token_positions
from lch_lens.circuits.tracing.removals.variants import VariantRunner
from lch_lens.circuits.tracing.traced_token import find_traced_token, tokenise_question
from lch_lens.data.prompts import PromptPair, PromptSet, parse_prompt_pairs
from lch_lens.engine.attention import Pattern
from lch_lens.engine.flow.model_heads import ends_of
from lch_lens.engine.flow.token_lookups import has_other_ways_in
from lch_lens.engine.forward import run
from lch_lens.errors import CentroidError, DataError, check_count
from lch_lens.laws.first_use import require_laws
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.architecture import Architecture
from lch_lens.patching.baselines import Baseline, Counterfactual
from lch_lens.patching.one_sequence import require_one_sequence
from lch_lens.patching.precision import PrecisionName, TrialResult
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.unit_choice import names_in, require_traceable, saes_in, with_tokens
from lch_lens.reference.made_up_images import image_numbers, made_up_image
from lch_lens.reference.reference import Reference
from lch_lens.reference.stored_means import model_name
from lch_lens.targets.target import Target, refuse_beside_target
from lch_lens.tasks.displayed_example import DisplayedExample, display_example, logit_names, picture_of
from lch_lens.tasks.metrics import PairMetric
from lch_lens.tasks.task_data import Scope, TaskData, pair_data, prompt_preprocessor

_MOST_NODES = 1000
_N_PREDICTIONS = 5


@public
def trace(
    model: nn.Module,
    prompt: Any,
    toward: Any = None,
    versus: Any = None,
    size: int = 30,
    reference: Any = None,
    *,
    counterfactual: Any = None,
    target: Any = None,
    step: int = 0,
    units: str | nn.Module | Sequence[str | nn.Module] = ("heads", "neurons"),
    check: bool = True,
    template_tokens: bool = False,
    seed: int = 0,
    separator: str | None = None,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    distributed: bool = False,
    precision: PrecisionName = "auto",
    **model_kwargs: Any,
) -> Graph:
    """Return the graph of the units that one answer to one prompt needs most, found by really removing them.

    Args:
        model: A language model or a transformer classifier, of any supported kind.
        prompt: A text, a chat, a tensor of tokens, or an image.
        toward: The answer: a text, a token's number, a class, or a set of tokens. Defaults to the model's top token.
        versus: Another answer. The metric is the logit of `toward` less this one's, or else less the mean logit.
        size: How many heads and neurons, each at one position. They are those that help the answer most, and for up to
            a tenth of them, those that hinder it most. Up to a quarter are units that the chosen heads read. Up to as
            many of the prompt's tokens are nodes too. An image's units are pooled over its patches, and its tokens are
            up to five regions.
        reference: A `Reference`, or the data for one. A removed unit takes its mean there. Defaults to a sample of the
            model's own text; for an image, to made-up images that show nothing; and else to this prompt's own tokens.
        counterfactual: Another input, whose values removed units then take in place of the means.
        target: A value inside the model to explain, in place of an answer: a neuron, as `("neurons", layer, index)`;
            an SAE's latent, as `(sae, index)`; or a `Direction`. It is read at the last token, unless a position
            follows, as in `(direction, -2)`. Its value is then the metric, and the nodes are units before it.
        step: Which token of a longer reply to explain, from 0. The reply is `toward`, or else the model's greedy one.
            Only that token of `toward` and `versus` counts.
        units: "heads", "neurons", "mlps", SAEs, or a list of those. Edges pass through whatever is left out. An SAE of
            a layer's output takes the place of that layer's own units.
        check: Whether to measure the graph. Otherwise it is the gradient's guess, which is quick and often wrong.
        template_tokens: Whether special tokens, and those that a chat template adds, can be nodes too.
        seed: The seed for the default reference, for the tokens' swaps, and for the random units of the checks.
        separator: What is put before an answer, as for `Task`. By default a word gets a space before it.
        batch_size: How many rows go in one pass of the reference or the checks. By default a size is chosen.
        processor: The tokenizer or image processor. Defaults to the model's.
        progress: Whether to show a progress bar, once the call has taken two seconds.
        distributed: Whether to join the processes of a `torchrun` job. Each gets the graph, and none gets it sooner.
        precision: For a model in half precision, "auto" and "float32" compute in float32, and "model" doesn't. If the
            model can't be run in float32, "auto" goes on without it and "float32" is refused.
        **model_kwargs: `prepend_bos`, `template_options`, and the arguments of the model's forward pass.

    Returns:
        The graph, with its `nodes`, `edges` and `checks`.

    Example:
        >>> graph = lch.circuits.trace(model, "Michael Jordan plays the sport of", size=5, reference=["The cat sat"])
        >>> graph.nodes
    """
    anatomy = anatomy_of(model)
    kinds = [units] if isinstance(units, str | nn.Module) else list(units)
    saes = saes_in(kinds)
    _check_arguments(anatomy, kinds, size, step, seed)
    prompt_pair = _one_prompt(prompt, counterfactual)
    parsed_target = None if target is None else Target.parse(target)
    if target is not None:
        refuse_beside_target(toward=toward, versus=versus, step=step or None, separator=separator)
        separator = ""  # No answer follows, so the prompt keeps any final space.
    settings = RunSettings(
        batch_size=batch_size,
        processor=processor,
        progress=progress,
        distributed=distributed,
        precision=precision,
        model_kwargs=model_kwargs,
    )
    preprocessor = prompt_preprocessor(anatomy, saes if parsed_target is None else saes + parsed_target.saes, settings)
    preprocessor.require_chat([prompt_pair.prompt])
    preprocessor.find_tokenizer()  # The graph shows tokens as text, also if the prompt is given as tokens.
    question = tokenise_question(prompt_pair, toward, versus, step, separator, preprocessor)
    baseline_name = "mean" if counterfactual is None else "counterfactual"
    scope = Scope(kinds, layers=None, by_position=True, baseline=baseline_name)
    metric: PairMetric | Target = parsed_target or "logit_diff"

    with pair_data([question.pair], metric, preprocessor, scope, baseline_name, "Trace", settings) as prompt_data:
        traced = find_traced_token(prompt_data, question)
        pair = traced.pair
        data = replace(prompt_data, pairs=[pair], n_positions=pair.length or prompt_data.n_positions)
        batch = data.batch([pair])
        require_laws(anatomy, ["tokens"], layers=None, example=batch.prompts)
        node_units = node_units_of(data, batch)
        image = None if node_units.by_position else batch.prompts.input[0]

        if isinstance(reference, Reference):
            means = reference._means_for(with_tokens(anatomy, batch.prompts, data.units.groups), preprocessor.kwargs)
        else:
            reference = _compute_reference(anatomy, reference, prompt_pair, image, kinds, seed, settings)
            means = reference._means
        baseline: Baseline = means.means.baseline("mean", node_units) if counterfactual is None else Counterfactual()

        example = display_example(data, pair)
        positions = token_positions(data, question.pair.length, with_template=template_tokens)
        regions = [] if image is None else find_regions(data, batch, size)
        checks = None
        if check:
            runner = VariantRunner(Experiment(replace(data, units=node_units), baseline))
            tables = measured_graph(runner, positions, regions, size, seed)
            _warn_of_rounding(runner, tables.nodes)
            checks = ablation_checks(runner, tables.nodes, traced.probability, seed)
        else:
            tables = predicted_graph(node_units, baseline, batch, positions, regions, size)
        if image is None:
            nodes = tables.nodes.assign(token=[example.tokens[position] for position in tables.nodes["position"]])
        else:
            nodes = tables.nodes.assign(token=place_names(tables.nodes, regions))
        edges = tables.edges

        provenance = Provenance(
            model=model_name(node_units),
            counts=data.all_units.counts,
            target=example.target,
            left_out=data.left_out,
            architecture=Architecture.of(anatomy),
            prepend_bos=preprocessor.prepend_bos,
            had_bos=data.has_bos,
            template_options=preprocessor.template_options.to_remember(),
            processor=processor,
            saes=saes,
            means=means.restricted_to(data.units.keys),
        )
        # What a unit promotes among the logits says nothing of what it does to a target.
        acting_directly = _nodes_acting_directly(nodes, edges) if target is None else nodes[:0]
        graph = Graph(
            nodes=nodes,
            edges=edges,
            swaps=tables.swaps,
            regions=None if image is None else region_table(nodes, regions),
            patches=None if image is None else patch_table(tables.node_vectors),
            checks=checks,
            predictions=_top_predictions(data, traced.probabilities),
            probability=traced.probability,
            metric=tables.metric,
            reference=reference.description,
            promoted=promoted_tokens(data, acting_directly, _head_outputs(acting_directly, tables.node_vectors)),
            computed_in=data.precision.computed_in,
            _neurons=reference._ranges_and_examples(nodes, node_units.keys),
            _reference_tokens=reference._n_tokens,
            _attention=_attention_weights(data, nodes, example),
            _example=example,
            _picture=picture_of(data, pair.prompt),
            _kinds=list(data.units.kinds),
            _provenance=provenance,
            _prompt=StoredPrompt.of(batch, preprocessor, precision, parsed_target),
            _counterfactual=StoredCounterfactual.of(batch, preprocessor),
        )
        unit_vectors = {row: tables.node_vectors[row] for row in graph._unit_nodes.index}
        return with_groups(graph, GroupRemoval(graph, runner, unit_vectors) if check else None)


def _check_arguments(anatomy: Anatomy, kinds: list[str | nn.Module], size: int, step: int, seed: int) -> None:
    """Refuse counts that are out of range, kinds of unit that a graph can't have, and models that have no graph."""
    check_count("size", size, least=1)
    check_count("step", step, least=0)
    check_count("seed", seed, least=0)
    if size > _MOST_NODES:
        raise CentroidError(f"A graph has up to {_MOST_NODES:,} nodes. Pass a smaller size.")
    require_traceable(kinds)
    if not (anatomy.has_logits and anatomy.blocks):
        raise CentroidError("A graph explains a transformer's logit, and this model has none. Load one with its head.")
    require_one_sequence(anatomy, "A graph")
    if has_other_ways_in(anatomy):
        raise CentroidError(
            "A token's node stands for what is looked up for it, and this model uses a token's id in another way too, "
            "as when a hash of it picks the experts. Use effects with by_position=True."
        )


def _one_prompt(prompt: Any, counterfactual: Any) -> PromptPair:
    """Return the user's prompt and counterfactual as examples, and refuse several."""
    pairs = parse_prompt_pairs(prompt, counterfactual)
    if len(pairs) > 1:
        raise DataError(f"A graph is of one prompt, and these are {len(pairs)}. For several, make a Task and use find.")
    return pairs[0]


def _compute_reference(
    anatomy: Anatomy,
    data: Any,
    prompt: PromptPair,
    image: Float[Tensor, "channel height width"] | None,
    kinds: list[str | nn.Module],
    seed: int,
    settings: RunSettings,
) -> Reference:
    """Return the `Reference` that gives a graph its means and examples, when the user passed data or nothing.

    Without data it is of made-up images if the prompt is an `image`. Else it is of the model's own text, or of the
    prompt itself if the model writes none.
    """
    writes_text = anatomy.is_causal and not anatomy.classes
    description = None
    if data is None and image is not None:
        data = [made_up_image(image, number) for number in image_numbers(seed)]
        description = f"{len(data)} made-up images (seed {seed})"
    elif data is None and not writes_text:
        data = PromptSet([prompt])
        description = "the input's own tokens"
    reference = Reference.of(
        anatomy.model,
        data,
        saes=saes_in(kinds),
        units=names_in(kinds),
        seed=seed,
        batch_size=settings.batch_size,
        processor=settings.processor,
        progress=settings.progress,
        **settings.model_kwargs,
    )
    return replace(reference, description=description or reference.description)


def _warn_of_rounding(runner: VariantRunner, nodes: pd.DataFrame) -> None:
    """If the passes were in half precision, warn where its rounding could swamp the measured effects."""
    experiment = runner.experiment
    experiment.choose_precision(lambda _: TrialResult.of_effects(nodes["measured"].to_numpy()), experiment.pairs)


def _nodes_acting_directly(nodes: pd.DataFrame, edges: pd.DataFrame) -> pd.DataFrame:
    """Return the nodes whose edge to the logits has enough of their effect for their logit lens to mean something."""
    direct_effects = edges[edges["target"] == LOGITS].set_index("source")["effect"].reindex(nodes.index)
    return nodes[direct_effects / nodes["effect"] >= SMALLEST_DIRECT_SHARE]


def _head_outputs(nodes: pd.DataFrame, vectors: Sequence[Node]) -> dict[int, Float[Tensor, " d_model"]]:
    """Return what the attention heads among some nodes write at their positions, less their baselines, by row."""
    heads = nodes.index[nodes["kind"] == "heads"]
    return {
        row: vectors[row].written for row in heads if vectors[row].position is not None and not vectors[row].group.mixer
    }


def _top_predictions(data: TaskData, probabilities: Float[Tensor, " vocab"]) -> pd.DataFrame:
    """Return `Graph.predictions`: the model's likeliest tokens or classes, as `token` and `probability`."""
    top = probabilities.topk(min(_N_PREDICTIONS, len(probabilities)))
    return pd.DataFrame({"token": logit_names(data.preprocessor, top.indices.tolist()), "probability": top.values})


def _attention_weights(data: TaskData, nodes: pd.DataFrame, example: DisplayedExample) -> pd.DataFrame:
    """Return, for a graph's page, where each head among the nodes attends: its row as `unit`, and its `weights`.

    Heads that have no attention pattern, or none that can be read, are left out. A pooled head is shown from the
    class token, if the model has one.
    """
    if example.tokens[0] == "class":
        nodes = nodes.fillna({"position": 0})
    nodes = nodes.dropna(subset="position")
    anatomy = data.units.anatomy
    heads_by_group = heads_with_patterns(data.units.groups, nodes)
    reads = {}
    for group, heads in heads_by_group.items():
        indices_and_positions = heads[["index", "position"]].to_numpy(int).T.tolist()
        reads[group] = Pattern(ends_of(anatomy, group), indices_and_positions)
    patterns = run(anatomy, data.batch(data.pairs).prompts, reads) if reads else {}
    rows: list[tuple[int, list[float]]] = []
    for group, heads in heads_by_group.items():
        if patterns[group] is not None:
            rows += zip(heads.index, patterns[group][0].tolist(), strict=True)
    return pd.DataFrame(rows, columns=["unit", "weights"])
