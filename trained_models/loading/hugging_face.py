"""Hugging Face's own models, which a TransformerLens bridge rewrites and may get wrong."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from .copying import Behaviour
from .live import Live


@contextmanager
def quietly() -> Iterator[None]:
    """No chatter, and no draw from the global generator."""
    from transformers.utils import logging as their_logging

    disabled, bars = logging.root.manager.disable, their_logging.is_progress_bar_enabled()
    logging.disable(logging.ERROR)
    their_logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
        if bars:
            their_logging.enable_progress_bar()


def bridged(network: Any, tokenizer: Any) -> Any:
    """A bridge that shares the weights of `network`, and leaves its modules as they are."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    twin = deepcopy(network, {id(weight): weight for weight in network.parameters()})
    with quietly():
        bridge = build_bridge_from_module(twin, type(twin).__name__, hf_config=twin.config)
    bridge.tokenizer = tokenizer
    return bridge


def inside(bridge: Any) -> Any:
    """The rewritten Hugging Face model that a bridge runs, or None for any other model."""
    network = getattr(bridge, "original_model", None)
    return network if hasattr(network, "from_pretrained") else None


def rebuilt(bridge: Any) -> Any:
    """Hugging Face's own modules around a bridge's weights, or None if they cannot be had."""
    if (network := inside(bridge)) is None or getattr(bridge, "_weights_processed", False):
        return None
    stored = network.state_dict()
    try:
        with quietly():
            own, report = type(network).from_pretrained(
                None,
                config=deepcopy(network.config),
                state_dict={n.replace("._original_component", ""): w for n, w in stored.items()},
                dtype=network.dtype,
                attn_implementation="eager",
                output_loading_info=True,
            )
    except Exception:  # Each architecture raises its own kinds.
        return None
    return None if report["missing_keys"] else own.to(network.device)


@torch.no_grad()
def behaviour_of(network: Any, live: Live, values: Tensor, bridge: Behaviour) -> Behaviour:
    """On the task's tokens. Where a model gives no attention, the bridge's stands in."""
    assert live.ids is not None
    outputs, patterns, task = [], [], live.task
    for tokens in live.encode(values).split(1):  # Logits over a whole vocabulary are large.
        found = network(tokens, output_attentions=True, use_cache=False)
        outputs.append(found.logits[:, list(task.readout_positions)][..., live.answers])
        patterns += [torch.stack(found.attentions)] if getattr(found, "attentions", None) else []
    attention = torch.cat(patterns, dim=1) if patterns else bridge.patterns
    fits = attention.shape == bridge.patterns.shape
    return Behaviour(torch.cat(outputs), attention if fits else bridge.patterns, True)
