"""`Anatomy`: what the engine needs to know of any model. Each file here defines one side of it.

| File | Answers |
|---|---|
| `model_basics.py` | Which modules, dtype and device does the model have? Has it several towers? |
| `model_layers.py` | Where are each layer's attention, MLP and units? |
| `span_lookup.py` | At which sites does a span start and end? |
| `logit_path.py` | What lies between the last block and the logits? |
| `processed_weights.py` | Did TransformerLens process the weights, and what can be recovered? |
| `model_calls.py` | How is the model called, and which of its input is padding? |

These files hold what is true of most models. The subclasses in `hosts/` fill in the rest.
"""

from lch_lens.models.anatomy.logit_path import LogitPath
from lch_lens.models.anatomy.model_calls import ModelCalls
from lch_lens.models.anatomy.processed_weights import ProcessedWeights
from lch_lens.models.anatomy.span_lookup import SpanLookup


class Anatomy(SpanLookup, LogitPath, ProcessedWeights, ModelCalls):
    """Where a model's spans and units lie, and how the model is called.

    An anatomy holds no state of a pass. It caches what it finds, and users change their models between calls, so each
    public call makes a new one with `anatomy_of`.
    """
