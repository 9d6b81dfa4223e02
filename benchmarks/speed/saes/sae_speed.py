"""SAELens's runner on an MLP's centroids, beside the same run on that MLP's activations."""

import logging
import warnings

import datasets
import sae_lens

import lch_lens as lch
from benchmarks.common.measure import compare_costs, model_of, show, with_token_rates


def add_arguments(parser):
    parser.add_argument("data", help="a file of texts, such as likely.csv of The Geometry of Truth")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--layer", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=16384, help="in each run")
    parser.add_argument("--batch", type=int, default=8, help="sequences of 128 tokens, in a pass and in a step")
    parser.add_argument("--rounds", type=int, default=7)


def run(args):
    """Time whole training runs of one TopK SAE on each kind of input."""
    logging.getLogger("sae_lens").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sae_lens")
    model = model_of(args)
    span = lch.Span.mlp(args.layer)
    texts = [example.value for example in lch.open_data(args.data).read()]

    def train(source_model, hook_name):
        """Train one SAE with SAELens's runner, on what a model gives at a hook."""
        config = sae_lens.LanguageModelSAERunnerConfig(
            sae=sae_lens.TopKTrainingSAEConfig(d_in=model.cfg.d_model, d_sae=8 * model.cfg.d_model, k=32),
            hook_name=hook_name,
            dataset_path=args.data,
            training_tokens=args.tokens,
            store_batch_size_prompts=args.batch,
            train_batch_size_tokens=128 * args.batch,
            n_sequences_in_buffer=4 * args.batch,
            device=args.device,
            output_path=None,
            checkpoint_path=None,
            verbose=False,
            logger=sae_lens.LoggingConfig(log_to_wandb=False),
        )
        dataset = datasets.Dataset.from_dict({"text": texts})
        sae_lens.LanguageModelSAETrainingRunner(config, dataset, source_model).run()

    calls = {
        "activations": lambda: train(model, f"blocks.{args.layer}.mlp.hook_out"),
        "centroids": lambda: train(lch.CentroidModel(model, span), span.name),
    }
    show(f"{args.tokens:,} tokens", with_token_rates(compare_costs(calls, args.rounds), args.tokens))
