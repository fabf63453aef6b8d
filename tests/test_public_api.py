"""Every public name has a valid numpydoc docstring and a signature with specific types."""

import inspect
import typing
from annotationlib import Format, ForwardRef
from functools import cached_property

import pytest
from numpydoc.docscrape import get_doc_object
from numpydoc.validate import Validator, validate

import bmc_pymc as bmc
from bmc_pymc import protocols

# These checks concern only the layout of the source text.
LAYOUT_CHECKS = {
    # Requires a line break after the opening quotes. The summary starts on that line (PEP 257).
    "GL01",
}


def is_defined_in_package(value):
    return getattr(value, "__module__", "").partition(".")[0] == "bmc_pymc"


def find_public_methods(public_class):
    """Return the public methods that the package defines, including inherited ones, by name."""
    return {
        name: method
        for name, method in inspect.getmembers(public_class, inspect.isroutine)
        if not name.startswith("_")
        and not isinstance(method, cached_property)
        and is_defined_in_package(method)
    }


def find_public_objects():
    """Return the public functions, classes and methods, by qualified name."""
    objects = {}
    for module in (bmc, bmc.plots):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                continue
            qualified_name = f"{module.__name__}.{name}"
            objects[qualified_name] = value
            if inspect.isclass(value):
                for method_name, method in find_public_methods(value).items():
                    objects[f"{qualified_name}.{method_name}"] = method
    return objects


def is_bare_any(annotation):
    """Return whether `annotation` is `Any`, or an alias or a union that includes it.

    `Any` as a type argument, as in `Callable[..., Any]`, is not bare.
    """
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        return any(member.strip() in ("Any", "typing.Any") for member in annotation.split("|"))
    if isinstance(annotation, typing.TypeAliasType):
        return is_bare_any(annotation.__value__)
    if isinstance(annotation, typing.Union):
        return any(map(is_bare_any, typing.get_args(annotation)))
    return annotation is typing.Any


PUBLIC_OBJECTS = find_public_objects()


class PublicObjectValidator(Validator):
    """Compare a class's Parameters section with the `__init__` that the package defines.

    By default numpydoc uses `inspect.signature` of the class. For a subclass of `pm.Model`, that is
    the `(*args, **kwargs)` of PyMC's metaclass.
    """

    def __init__(self, obj_name):
        super().__init__(get_doc_object(PUBLIC_OBJECTS[obj_name]))

    @property
    def signature_parameters(self):
        if not inspect.isclass(self.obj):
            return super().signature_parameters
        if is_defined_in_package(self.obj.__init__):
            return Validator(get_doc_object(self.obj.__init__)).signature_parameters
        # The library that defines an inherited constructor documents its parameters.
        return ()


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_passes_numpydoc_validation(name):
    errors = validate(name, PublicObjectValidator)["errors"]
    assert [f"{code}: {message}" for code, message in errors if code not in LAYOUT_CHECKS] == []


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_signature_has_no_bare_any(name):
    function = PUBLIC_OBJECTS[name]
    if inspect.isclass(function):
        function = function.__init__
    if not is_defined_in_package(function):
        return  # The constructor is inherited from another library.
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    annotations = {key: parameter.annotation for key, parameter in signature.parameters.items()}
    annotations["return"] = signature.return_annotation
    assert [key for key, annotation in annotations.items() if is_bare_any(annotation)] == []


type AnyAlias = typing.Any


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (typing.Any, True),
        (typing.Any | None, True),
        (AnyAlias, True),
        ("Any | None", True),
        (dict[str, typing.Any], False),
        (int | None, False),
    ],
)
def test_bare_any_is_detected(annotation, expected):
    assert is_bare_any(annotation) == expected


@pytest.mark.parametrize("name", protocols.__all__)
def test_protocol_has_summary(name):
    # The development page has the examples for these classes.
    docstring = getattr(protocols, name).__doc__
    assert docstring
    # A dataclass or a named tuple without a docstring gets its signature as one.
    assert not docstring.startswith(f"{name}(")
