"""Causal language models from the Hugging Face hub or a local folder. Their own code never runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..base.devices import resolve_device
from ..base.errors import InputError
from ..base.files import expanded, folder_name, is_folder
from ..base.memory import is_out_of_memory, require_room
from ..network.model import Model
from ..tasks import Task
from ..tasks.prompts.rows import Prompts
from ..tasks.tokens import TokenTask, token_tasks
from .hugging_face import bridged, quietly
from .live import Live
from .wrapping import wrapped

MAX_PRETRAINED_PARAMETERS = 2_000_000_000

# Given none of these, Hugging Face may make up an empty tokenizer.
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_REMEDY = "give a Hugging Face name, or a folder that save_pretrained wrote"


def language_model(name: str, task: Task | Prompts, device: str) -> Model:
    """The model with its weights as they are, wrapped for `task`."""
    if not isinstance(task, TokenTask | Prompts):
        raise InputError(
            f"{name} is no checkpoint, and a language model cannot read the real numbers of "
            f"{task.name}; check the name, or choose {token_tasks()}"
        )
    target = resolve_device(device)
    has_tokenizer = not is_folder(name) or any(
        any(expanded(name).glob(pattern)) for pattern in _TOKENIZER_FILES
    )
    tokenizer, network = read_pretrained(name, has_tokenizer, attn_implementation="eager")
    family = type(network).__name__
    with _loading(name, f"TransformerLens cannot run this {family}, so choose another model"):
        bridge = bridged(network.to(target), tokenizer)
        bridge(torch.zeros(1, 2, dtype=torch.long, device=target))
    if target.type == "cpu":
        _require_room_for(network, f"the fused engine's copy of {name}")
    short_name = folder_name(expanded(name)) if is_folder(name) else name
    return wrapped(Live(bridge, task, None), short_name, network)


def read_pretrained(name: str, with_tokenizer: bool = True, **options: Any) -> tuple[Any, Any]:
    """The tokenizer, and the network in float32. `options` go to its `from_pretrained`."""
    folder, is_local = expanded(name), is_folder(name)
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
        _require_room_for(outline, f"the weights of {name}")
        tokenizer = AutoTokenizer.from_pretrained(source, **safely) if with_tokenizer else None
        network, report = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, **safely, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} has no weights for {missing[0]}; choose a causal language model")
    return tokenizer, network


def _require_room_for(network: Any, what: str) -> None:
    require_room(torch.float32.itemsize * network.num_parameters(), what, "choose a smaller model")


@contextmanager
def _loading(name: str, remedy: str) -> Iterator[None]:
    """A failure in one line."""
    try:
        with quietly():
            yield
    except InputError:
        raise
    except Exception as error:  # The hub, the files and each architecture raise their own kinds.
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split()).split(". ")[0].rstrip(".")[:200]
        raise InputError(
            f"cannot load the language model {name!r}: {cause or type(error).__name__}; {remedy}"
        ) from None
