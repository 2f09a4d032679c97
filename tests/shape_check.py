"""Checks the array shapes in the source's signatures while the tests run."""

import functools
import inspect

import jaxtyping
from jaxtyping import AbstractArray


def arrays_in(function):
    signature = inspect.signature(function)
    hints = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    hints["return"] = signature.return_annotation
    return {
        name: hint
        for name, hint in hints.items()
        if inspect.isclass(hint) and issubclass(hint, AbstractArray)
    }


def install():
    """Jaxtyping would wrap every function, and most have no array to check."""
    jaxtyped = jaxtyping.jaxtyped

    def where_needed(**options):
        def decorate(function):
            is_plain = inspect.isfunction(function) and not arrays_in(function)
            return function if is_plain else jaxtyped(function, **options)

        return decorate

    jaxtyping.jaxtyped = where_needed
    jaxtyping.install_import_hook("iclprobe", "shape_check.checker")


def checker(function):
    signature, arrays = inspect.signature(function), arrays_in(function)

    @functools.wraps(function)
    def checked(*args, **kwargs):
        values = signature.bind(*args, **kwargs).arguments | {"return": function(*args, **kwargs)}
        for name in arrays.keys() & values.keys():
            if not isinstance(values[name], arrays[name]):
                raise TypeError(f"{name} is not {arrays[name].__name__}")
        return values["return"]

    return checked if arrays else function
