"""The public signatures, a line each. `python tests/support/public_api.py MODULE` adds new ones."""

import importlib
import inspect
import re
import sys
from pathlib import Path

LISTED = Path(__file__).with_name("public_api.txt")
MADE_BY_THE_LIBRARY = ("Window.__init__", "Plot.__init__", "FakeArray.__init__")
# What the two files protocols.py declare is not promised.
INTERNAL = {
    "table",
    "as_url",
    "state_label",
    "step_cell",
    "rows_per_call",
    "watch_training_thread",
    "scan",
    "next_step",
    "first_step",
    "score_in",
    "warn_if_absent",
    "wait_until_idle",
    "weight_objects",
    "check_complete",
    "branch",
    "expect_position",
    "moments_up_to",
    "why_unable_to_branch",
    # Nor is what a branch tells a `Decay`.
    "make_up_for",
    # Nor is what staging/controls.py declares, or what a `Snapshot` tells its trigger.
    "copy_state",
    "begin_save",
    "begin_save_part",
    "note_save",
    "standing",
}


def signature(function):
    full = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in full.parameters.values()]
    for index, one in enumerate(bare):
        if inspect.isfunction(one.default):
            bare[index] = one.replace(default=...)
    # Python puts the class's name before one that only says that its argument is positional.
    return re.sub(r"\b_[A-Z]\w*?__", "__", str(inspect.Signature(bare)))


def members(kind):
    for base in kind.__mro__:
        if base.__module__.startswith("stepsignal"):
            for name in vars(base).keys() - INTERNAL:
                if name in ("__init__", "__enter__", "__getitem__") or not name.startswith("_"):
                    yield name, inspect.getattr_static(kind, name)


def lines_of(module_name):
    module, lines = importlib.import_module(module_name), set()
    for name in module.__all__:
        public, prefix = getattr(module, name), f"{module_name}:{name}"
        lines.add(prefix + signature(public) if inspect.isfunction(public) else prefix)
        for member, value in members(public) if inspect.isclass(public) else ():
            hook = member.startswith("on_") and name != "Callback"
            internal = f"{name}.{member}" in MADE_BY_THE_LIBRARY
            if not (hook or internal) and not member.startswith("test_"):
                arguments = signature(value) if inspect.isfunction(value) else ""
                lines.add(f"{prefix}.{member}{arguments}")
    return lines


def extends(new, old):
    """Whether it is the same signature, with optional arguments at the end or more of them so."""
    if new.replace("=<absent>", "") == old:
        return True
    return old.endswith(")") and re.fullmatch(re.escape(old[:-1]) + r"(, \*|, \w+=[^,]+)+\)", new)


def check_api(module_name):
    listed = {
        line for line in LISTED.read_text().splitlines() if line.startswith(module_name + ":")
    }
    found = lines_of(module_name)
    broken = {line for line in listed - found if not any(extends(new, line) for new in found)}
    assert not broken, "these are promised to users; only add optional arguments to them"
    assert not found - listed, f"run: python tests/support/public_api.py {module_name}"


if __name__ == "__main__":
    lines = lines_of(sys.argv[1]).union(LISTED.read_text().splitlines())
    LISTED.write_text("".join(f"{line}\n" for line in sorted(lines)))
