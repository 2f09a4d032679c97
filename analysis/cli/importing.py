from pathlib import Path
from typing import Annotated

import typer

from ._options import Overwrite, PluginFile, opened
from ._terminal import say


def import_(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="SOURCE",
            help="A HookedTransformer's state dict, or a run of Garg et al.: folder or file.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The checkpoint folder to write.")],
    task: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The task, as NAME,key=value. A run names its own."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="What tensors cannot tell: act_fn, normalization_type, attention_dir, eps or "
            "attn_scale. Repeat it, or separate with commas.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    plugin: PluginFile = None,
) -> None:
    """Convert a model that was trained elsewhere into a checkpoint."""
    from iclprobe.trained_models.base.errors import InputError
    from iclprobe.trained_models.base.files import expanded
    from iclprobe.trained_models.loading.checkpoint import WEIGHTS, save
    from iclprobe.trained_models.loading.importing import import_model
    from iclprobe.trained_models.tasks import also_known

    from ..report.probe_page import describe

    source, out = expanded(source), expanded(out)
    if source.resolve() == (out / WEIGHTS).resolve():
        raise InputError(f"the checkpoint would replace {source} itself; choose another --out")
    with also_known(opened(plugin).tasks):
        model = import_model(source, task, ",".join(settings or ()))
    save(model, out, overwrite=overwrite)
    say(model.origin)
    say(f"{describe(model)}.")
    say(f"Checkpoint: {out}")
