"""Causal language models from the Hugging Face hub or a local folder. Their own code never runs."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..base.devices import resolve_device
from ..base.errors import InputError
from ..base.files import expanded
from ..network.model import Model
from ..tasks import Task
from ..tasks.tokens import TokenTask
from .wrapping import wrap

MAX_PRETRAINED_PARAMETERS = 2_000_000_000

_REMEDY = "give a Hugging Face name, or a folder that save_pretrained wrote"


def language_model(name: str, task: Task, device: str) -> Model:
    """The model as a `TransformerBridge` with its weights as they are, wrapped for `task`."""
    if not isinstance(task, TokenTask):
        raise InputError(
            f"{name} is no checkpoint, and a language model cannot read the real numbers of "
            f"{task.name}; check the name, or choose induction or text-retrieval"
        )
    target = resolve_device(device)
    tokenizer, network = read_pretrained(name, attn_implementation="eager")

    from transformer_lens.model_bridge import TransformerBridge

    with _loading(name, "TransformerLens must support its architecture"):
        bridge = TransformerBridge.boot_transformers(
            network.name_or_path, hf_model=network.to(target), tokenizer=tokenizer, device=target
        )
    return wrap(bridge, task, name=expanded(name).absolute().name if _is_folder(name) else name)


def read_pretrained(name: str, **options: Any) -> tuple[Any, Any]:
    """The tokenizer, and the network in float32. `options` go to its `from_pretrained`."""
    folder, is_local = expanded(name), _is_folder(name)
    if not is_local and (not name or name.startswith((".", "/", "~"))):
        raise InputError(f"the language model {name!r} is not a folder; {_REMEDY}")
    if is_local and not (folder / "config.json").is_file():
        raise InputError(f"the folder {name!r} has no config.json; {_REMEDY}")

    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer  # This takes seconds.

    source = str(folder) if is_local else name
    safely = {"trust_remote_code": False, "local_files_only": is_local}
    with _loading(name, _REMEDY if is_local else f"check the network, and {_REMEDY}"):
        config = AutoConfig.from_pretrained(source, **safely)
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if (size := outline.num_parameters()) > MAX_PRETRAINED_PARAMETERS:
            raise InputError(
                f"{name} has {size:,} parameters, past the limit of "
                f"{MAX_PRETRAINED_PARAMETERS:,}; choose a smaller model"
            )
        tokenizer = AutoTokenizer.from_pretrained(source, **safely)
        network, report = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, **safely, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} has no weights for {missing[0]}; choose a causal language model")
    return tokenizer, network


def _is_folder(name: str) -> bool:
    return bool(name) and os.path.isdir(expanded(name))  # noqa: PTH112 - Path's raises if overlong.


@contextmanager
def _loading(name: str, remedy: str) -> Iterator[None]:
    """No chatter, no draw from the global generator, and a failure in one line."""
    from transformers.utils import logging as their_logging

    disabled, bars = logging.root.manager.disable, their_logging.is_progress_bar_enabled()
    logging.disable(logging.ERROR)
    their_logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:  # The hub, the files and each architecture raise their own kinds.
        cause = " ".join(str(error).split()).split(". ")[0].rstrip(".")[:200]
        raise InputError(
            f"cannot load the language model {name!r}: {cause or type(error).__name__}; {remedy}"
        ) from None
    finally:
        logging.disable(disabled)
        if bars:
            their_logging.enable_progress_bar()
