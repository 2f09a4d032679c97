from ._terminal import show_table


def models() -> None:
    """List the shipped models, the constructions, and the recipes that have no model."""
    from iclprobe.circuits.constructions import CONSTRUCTIONS
    from iclprobe.trained_models import zoo
    from iclprobe.trained_models.base.settings import read_text

    trained = zoo.checkpoints()
    rows = [
        (name, "trained" if name in trained else "recipe only", read_text(path).split("\n")[0][2:])
        for name, path in zoo.recipes().items()
    ]
    rows += [(f"construction:{name}", "built", what) for name, what in CONSTRUCTIONS.items()]
    show_table(("name", "kind", "what it is"), rows)
