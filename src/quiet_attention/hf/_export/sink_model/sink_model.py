"""`to_sink_model`: an absorbed model as a stock one with learned sinks."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import GraniteSWAForCausalLM, PreTrainedModel

from ...._trace.model_state import full_precision
from ..._absorb.stored import Absorbed, absorbed_of
from .. import granite_swa, stock
from .fit import fit
from .report import SinkModelReport, evaluate, run_for_activations
from .rows import read_rows

_RUINED_KL = 0.5


@torch.inference_mode(False)  # The fit needs gradients, and the result must be trainable.
def to_sink_model(absorbed: PreTrainedModel, batches: Iterable[Any]) -> tuple[Any, SinkModelReport]:
    """Approximate an absorbed model by a stock `granite_swa`, which has learned sinks and no prefix.

    Each head's stored key becomes one constant sink logit and a bias on the keys, and its stored value
    becomes two more biases. No other weight changes. `export` writes the result for vLLM and llama.cpp.
    This is not exact, so read the report.

    Args:
        absorbed: A Llama, Mistral, Qwen2, Phi-3 or Granite model from `absorb`. It is not changed.
        batches: Text like that which the model will read, as a tensor of token ids, a tokenizer's output,
            or an iterable of those. About 2,000 tokens are enough, and only the first 4,096 tokens or 64
            rows are read. About a quarter is held out of the fit, for the report.

    Returns:
        A new model, with its own copy of the weights and in evaluation mode, and the report.

    Raises:
        ValueError: If `granite_swa` cannot hold the model, if `absorb` was given a prefix of several tokens,
            or if the result is ruined, which means a mean KL divergence of more than 0.5.

    Example:
        >>> import torch, transformers
        >>> from quiet_attention import hf
        >>> sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
        >>> model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes))
        >>> sink_model, report = hf.to_sink_model(hf.absorb(model), [torch.randint(3, 99, (4, 80))])
        >>> type(sink_model).__name__, report.kl_rest < 0.01
        ('GraniteSWAForCausalLM', True)
    """
    stock.check_is_model("absorbed", absorbed)
    if (record := absorbed_of(absorbed)) is None:
        raise ValueError(
            f"absorbed must be an absorbed model, got a {type(absorbed).__name__} that is not: "
            "call quiet_attention.hf.absorb(model) first"
        )
    try:
        sink_model = _unfitted(absorbed, record)
    except ValueError as error:
        raise ValueError(f"{type(absorbed).__name__} cannot become a sink model: {error}") from None
    rows = read_rows(batches, record, absorbed.config.vocab_size)
    with torch.no_grad(), full_precision(absorbed.device):
        # Until it is fitted, the sink model computes the prefix as the original model did.
        prefix = torch.tensor([record.prefix], device=absorbed.device)
        prefix_activation = run_for_activations(sink_model, prefix)[1].max().item()
        fit(sink_model, absorbed, rows.fitted, rows.is_templated)
        report = evaluate(sink_model, absorbed, rows.held_out, prefix_activation)
    if not report.kl <= _RUINED_KL:
        raise ValueError(
            f"{type(absorbed).__name__} cannot become a sink model: the result is ruined, with a mean KL "
            f"divergence of {report.kl:.3g} where {_RUINED_KL} is the limit.\n{report}"
        )
    return sink_model.requires_grad_(True), report


def _unfitted(absorbed: Any, record: Absorbed) -> Any:
    """A `granite_swa` that computes what the model did before it was absorbed, but for the window."""
    granite_swa.check_family(absorbed)
    stock.check_weights_are_plain(absorbed)
    # The report cannot be left to catch this. A model that has lost its instructions still predicts well.
    if record.given not in (1, None):
        raise ValueError(
            f"it was given a prefix of {record.given} tokens, and a sink would lose what they say, as of a "
            "system prompt. Absorb one token, which absorb(model, batches=...) lengthens where that helps, "
            "and leave the rest in the text"
        )
    config, weights = granite_swa.rewrite(absorbed, biases=True, window=record.window)
    # The sinks take the model's dtype, as they will on loading, so the report is of the model that is served.
    copies = {name: x.to(absorbed.dtype) if ".sinks" in name else x.clone() for name, x in weights.items()}
    # A start token would bring the outliers back, so `export` writes a tokenizer that adds none.
    config["add_bos_token"] = False
    sink_model = stock.build(GraniteSWAForCausalLM, config, copies, absorbed)
    sink_model.tie_weights()
    sink_model.name_or_path = sink_model.config.name_or_path = absorbed.name_or_path
    return sink_model.to(absorbed.device)
