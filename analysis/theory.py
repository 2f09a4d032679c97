"""A theory: a paper's parts in one object. Built-in papers and a user's own are alike in this."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from iclprobe.circuits.constructions.construction import Catalogue
from iclprobe.probes.programs import Program, check_programs
from iclprobe.probes.roles import Quantities, Role, check_roles, checked_quantities
from iclprobe.trained_models.base.errors import InputError, called
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.importing import Importer
from iclprobe.trained_models.tasks import TASKS, Batch, Task, also_known
from iclprobe.trained_models.tasks.interface import name_of


@dataclass(frozen=True)
class Study:
    """A study with several tables and a section of its own. A user's is a plain function.

    Its functions are named as `module:function`, so that they are imported only to be called.
    """

    about: str
    tables: str
    """From the model, prompts, seed and `on_stage`."""
    section: str
    """From the model and all its tables: figures by name, and what `template` sees as `study`."""
    template: Path


@dataclass(frozen=True)
class Experiment:
    """An experiment with figures and options. A user's is a plain function."""

    module: str
    """Its `run` goes from a `Setup` to a `Writeup`. It loads matplotlib, so is imported late."""
    takes: tuple[str, ...] = ()
    """The options of `iclprobe replicate` that it can use."""

    @property
    def run(self) -> Callable[..., Any]:
        return import_module(self.module).run

    @property
    def shipped(self) -> Path:
        """The folder of its result tables, if it takes `retrain`."""
        return Path(import_module(self.module).SHIPPED)


@dataclass(frozen=True, eq=False)
class Theory:
    """A paper's parts. It applies to its `tasks` and their subclasses or, with none, to any task.

    `roles(task)` gives a list of roles, and `programs(task)` one of programs.
    `quantities(task, batch)` gives by name what its algorithms compute, each [batch, query or 1,
    key], in terms of which a head with no role may be described. The other parts are functions by
    name, and the first line of a function's docstring describes it:

    - `constructions`: `f(**parameters)` gives a model, which opens as `construction:NAME`.
    - `studies`: `f(model, prompts, seed)` gives a table, which every probe adds to its report.
    - `experiments`: `f(seed, device)` gives a table of claims, for `iclprobe replicate`.

    >>> theory = Theory("recall", tasks=[Recall], roles=roles, constructions={"lookup": lookup})
    >>> probe(load("construction:lookup", theory=theory), theory)
    """

    name: str
    _: KW_ONLY
    citation: str = ""
    tasks: Sequence[type[Task]] = ()
    roles: Callable[[Any], Sequence[Role]] | None = field(default=None, repr=False)
    programs: Callable[[Any], Sequence[Program]] | None = field(default=None, repr=False)
    quantities: Callable[[Any, Batch], Mapping[str, Any]] | None = field(default=None, repr=False)
    constructions: Catalogue = field(default_factory=dict, repr=False)
    studies: Mapping[str, Study | Callable[..., Any]] = field(default_factory=dict, repr=False)
    experiments: Mapping[str, Experiment | Callable[..., Any]] = field(
        default_factory=dict, repr=False
    )
    importers: Sequence[Importer] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        def require(holds: object, rule: str) -> None:
            if not holds:
                raise InputError(f"theory {self.name!r}: {rule}")

        require(isinstance(self.tasks, list | tuple), "tasks must be a list of Task classes")
        for task in self.tasks:
            name_of(task)
        for part in ("roles", "programs", "quantities"):
            own = getattr(self, part)
            require(own is None or callable(own), f"{part} must be a function of the task")
        for part in ("constructions", "studies", "experiments"):
            require(isinstance(own := getattr(self, part), Mapping), f"{part} must be a dict")
            for name, one in own.items():
                is_plain = isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,79}", name)
                require(is_plain, f"{name!r:.60} cannot be a name; use letters, digits and hyphens")
                is_function = callable(one) or isinstance(one, Study | Experiment)
                require(is_function, f"{part}[{name!r}] must be a function")


Theories = Theory | Sequence[Theory]
"""A user's own, which come after the built-in ones."""
Roles = Sequence[Role] | Callable[[Any], Sequence[Role]] | Theories | None
"""A list of roles, a function that gives a task's, or theories. None is the built-in ones."""

BUILT_IN: dict[str, Theory] = {}


def install(*theories: Theory) -> None:
    """Make these built in. `analysis.papers` does it, so that nothing here imports a paper."""
    for theory in theories:
        BUILT_IN.setdefault(theory.name, theory)
        TASKS.update({name_of(task): task for task in theory.tasks})


def theories(own: Theories = (), task: Task | None = None) -> list[Theory]:
    """The built-in theories and then `own`. With `task`, only those that apply to it."""
    added = list(own) if isinstance(own, list | tuple) else [own]
    for theory in added:
        if not isinstance(theory, Theory):
            raise InputError(f"{theory!r:.60} is not a Theory; pass one, or a list of them")
    every: list[Any] = list(dict.fromkeys([*BUILT_IN.values(), *added]))
    return [t for t in every if task is None or isinstance(task, tuple(t.tasks) or Task)]


def theories_in(roles: Roles) -> Any:
    """The theories that a caller passed as `roles`, if any."""
    given = roles if isinstance(roles, list | tuple) else [roles]
    return given if any(isinstance(one, Theory) for one in given) else ()


def named(part: str, own: Theories = (), task: Task | None = None) -> dict[str, Any]:
    """The `constructions`, `studies` or `experiments` of all the theories, by name."""
    found: dict[str, Any] = {}
    for theory in theories(own, task):
        for name, one in getattr(theory, part).items():
            if found.setdefault(name, one) is not one:
                raise InputError(f"two {part} are called {name!r}; rename that of {theory.name}")
    return found


def about(part: Any) -> str:
    """The line that describes a construction, a study or an experiment."""
    part = part.run if isinstance(part, Experiment) else part
    return getattr(part, "about", None) or (part.__doc__ or "").strip().partition("\n")[0]


def tasks_of(own: Theories) -> AbstractContextManager[None]:
    """Inside the block, configs may name these theories' tasks too."""
    return also_known(task for theory in theories(own) for task in theory.tasks)


def roles_for(task: Task) -> list[Role]:
    """The roles that the task's paper predicts. A subclass of a task has those of its parent."""
    found = chosen_roles(task, None)
    return found if type(task) in TASKS.values() else [_Inherited(**vars(role)) for role in found]


class _Inherited(Role):
    """A role that a task has from its parent."""


def chosen_roles(task: Task, roles: Roles) -> list[Any]:
    if roles is not None and not theories_in(roles):
        given: Any = roles(task) if callable(roles) else roles
        return [given] if isinstance(given, Role) else _without_replaced(list(given))
    return _gathered(task, roles, "roles", "label", check_roles)


def _without_replaced(roles: list[Any]) -> list[Any]:
    """In `[*roles_for(task), *own]`, one's own replaces a role that the task only inherits."""
    own = {getattr(role, "label", None) for role in roles if not isinstance(role, _Inherited)}
    return [role for role in roles if not (isinstance(role, _Inherited) and role.label in own)]


def chosen_programs(task: Task, roles: Roles) -> list[Program]:
    """Those of the task's paper, and of any theories that a caller passed as `roles`."""
    programs = _gathered(task, roles, "programs", "name", check_programs)
    check_programs(task, programs)
    return programs


def chosen_quantities(task: Task, roles: Roles) -> Quantities:
    """Likewise. A subclass of a paper's task may lack what that paper's quantities need."""

    def of(theory: Theory, batch: Batch) -> dict[str, Any]:
        source = f"{theory.name}'s quantities"
        found = called(source, theory.quantities, task, batch) if theory.quantities else {}
        return checked_quantities(found, batch, source)

    batch, own = task.sample(8, stream(0), task.conditions[0]), []
    for theory in theories(theories_in(roles), task):
        with suppress(InputError) if theory in BUILT_IN.values() else nullcontext():
            if of(theory, batch):
                own.append(theory)
    return lambda batch: {name: one for theory in own for name, one in of(theory, batch).items()}


def _gathered(
    task: Task, roles: Roles, part: str, key: str, check: Callable[[Task, list[Any]], None]
) -> list[Any]:
    """A user's own replaces a built-in one with the same `key`."""
    inherited, added = list[Any](), list[Any]()
    for theory in theories(theories_in(roles), task):
        make = getattr(theory, part)
        own = called(f"{theory.name}'s {part}", make, task) if make else None
        if own and not isinstance(own, Iterable):
            raise InputError(f"{theory.name}'s {part}: got a {type(own).__name__}; return a list")
        (inherited if theory in BUILT_IN.values() else added).extend(own or ())
    if type(task) not in TASKS.values():  # A subclass may have dropped what some of them need.
        inherited = [one for one in inherited if _passes(check, task, [one])]
    keys = {getattr(one, key, None) for one in added}
    return [one for one in inherited if getattr(one, key) not in keys] + added


def _passes(check: Callable[..., None], *arguments: Any) -> bool:
    try:
        check(*arguments)
    except InputError:
        return False
    return True
