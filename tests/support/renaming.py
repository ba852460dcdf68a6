"""Tries an adapter against a release of its framework in which one private name has changed.

Importing a whole framework again for each name would take minutes. The same disagreement comes
about if the name changes on our side: the adapters' source is imported afresh with the name
rewritten, and so looks for something that the real, untouched framework does not have.
"""

import ast
import re
import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from unittest import mock

import stepsignal

PACKAGE = "stepsignal.adapters"
NOT_FOREIGN = {"_Self", "_asdict", "_replace"}
ADAPTERS = Path(stepsignal.__file__).with_name("adapters")


def gone(name):
    """Return what the adapter looks for under `renamed`, and so what its messages say."""
    return f"{name}_gone"


@contextmanager
def fresh_adapters():
    """Make the imports of adapters inside this block load them again."""
    kept = _forget_adapters()
    try:
        yield
    finally:
        _forget_adapters()
        sys.modules.update(kept)
        vars(stepsignal).pop("adapters", None)
        if PACKAGE in kept:
            stepsignal.adapters = kept[PACKAGE]


def _forget_adapters():
    names = [name for name in sys.modules if f"{name}.".startswith(f"{PACKAGE}.")]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def renamed(name):
    """Import the adapter inside this block, and its framework will seem to have renamed `name`."""
    pattern, get_code = re.compile(rf"\b{re.escape(name)}\b"), SourceFileLoader.get_code
    rewritten = []

    def rewriting(loader, module):
        if module.startswith(f"{PACKAGE}."):
            source, count = pattern.subn(gone(name), loader.get_source(module))
            if count:
                rewritten.append(module)
                return compile(source, loader.path, "exec")
        return get_code(loader, module)

    with fresh_adapters(), mock.patch.object(SourceFileLoader, "get_code", rewriting):
        yield
    assert rewritten, f"no adapter that was imported in this block mentions {name}"


@contextmanager
def renamed_in(module_name, name):
    """Act as `renamed` for one module outside adapters/, which others have imported from already.

    Its source runs again in its own namespace, so what was imported from it sees the change too.
    """
    module = import_module(module_name)
    source = Path(module.__file__).read_text(encoding="utf-8")
    source, count = re.subn(rf"\b{re.escape(name)}\b", gone(name), source)
    assert count, f"{module_name} does not mention {name}"
    kept = dict(vars(module))
    try:
        exec(compile(source, module.__file__, "exec"), vars(module))
        yield
    finally:
        vars(module).update(kept)


def private_names_in(*parts):
    """Return the underscored names that these files or folders of adapters/ use and do not define.

    Those are attributes, imported names, and strings that could be given to `getattr`.
    """
    paths = [ADAPTERS / part for part in parts]
    files = [file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])]
    found = set()
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            found.update(_foreign_names(node))
    return {name for name in found if re.fullmatch(r"_[A-Za-z]\w*", name)} - NOT_FOREIGN


def _foreign_names(node):
    if isinstance(node, ast.Attribute):
        owner = getattr(node.value, "func", node.value)  # `super()` is a call
        if getattr(owner, "id", None) not in ("self", "cls", "super"):
            yield node.attr
    elif isinstance(node, ast.ImportFrom) and not node.module.startswith("stepsignal"):
        yield from (alias.name for alias in node.names)
    elif type(node).__name__ in ("Constant", "Str"):
        text = ast.literal_eval(node)
        words = text.split() if isinstance(text, str) else []
        if all(word.isidentifier() for word in words):  # one name, or a list of them
            yield from words


@contextmanager
def listing_patches():
    """Import the adapter inside this block. The set fills with "Class.name" for each patch."""
    with fresh_adapters():
        hooking, patches = import_module(f"{PACKAGE}.hooking"), set()
        replace = hooking.replace

        def noting(undo, owner, name, value):
            patches.add(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
            replace(undo, owner, name, value)

        hooking.replace = noting
        yield patches
