"""The public Python names and signatures, as a user's import finds them.

Only what the package itself defines is recorded, so the record holds on every version of
Python and of torch.
"""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
from inspect import Parameter

PROTOCOL = re.compile(
    r"__(call|enter|exit|iter|next|reversed|len|bool|contains|getitem|dlpack.*)__"
)
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def survey(package):
    facts, unseen, pending = {}, {}, [package]

    def is_ours(value):
        return str(getattr(value, "__module__", "")).partition(".")[0] == package

    while pending:
        name = pending.pop()
        try:
            module = importlib.import_module(name)
            defined = [key for key, value in vars(module).items() if is_ours(value)]
            public = getattr(module, "__all__", [key for key in defined if key[0] != "_"])
            values = {key: getattr(module, key) for key in public}
        except ImportError as why:
            missing = why.name or getattr(why.__cause__ or why.__context__, "name", None)
            if not missing or missing.partition(".")[0] == package:
                raise
            unseen[name] = f"{missing} is not installed"
            continue
        facts[name] = "module"
        for key, value in values.items():
            facts |= describe(f"{name}.{key}", value, is_ours)
        inner = pkgutil.iter_modules(getattr(module, "__path__", []))
        pending += [f"{name}.{found.name}" for found in inner if found.name[0] != "_"]
    return dict(sorted(facts.items())), [], unseen


def describe(name, value, is_ours):
    if inspect.ismodule(value):
        return {name: "module"}
    if not inspect.isclass(value):
        return {name: "function" + signature(value) if callable(value) else "attribute"}
    facts = {name: "class"}
    for base in reversed(value.__mro__[:-1]):
        if base is not value and base.__name__[0] != "_" and "._native" not in base.__module__:
            facts[f"{name}.<is a {base.__name__}>"] = "base"
        if not is_ours(base):
            continue
        members = vars(base)
        for key in ("__new__", "__init__"):
            if inspect.isfunction(members.get(key)):
                facts[name] = "class" + signature(members[key], skip=1)
        for key in {*members, *inspect.get_annotations(base), *set_in_init(members)}:
            if key[0] != "_" or PROTOCOL.fullmatch(key):
                facts[f"{name}.{key}"] = member(members.get(key))
    return facts


def member(value):
    if isinstance(value, classmethod | staticmethod):
        return "function" + signature(value.__func__, skip=isinstance(value, classmethod))
    if isinstance(value, property):
        return "attribute" if value.fset else "read-only attribute"
    return "method" + signature(value, skip=1) if callable(value) else "attribute"


def set_in_init(members):
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(members.get("__init__"))))
    except (OSError, TypeError):
        return []
    stores = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", 0), ast.Store))
    return [
        node.attr for node in stores if ast.unparse(node) == f"self.{getattr(node, 'attr', '')}"
    ]


class Source(str):
    __repr__ = str.__str__


def signature(function, skip=0):
    """With no annotations, and `...` for a default that is no literal. Empty if there is none."""
    # What Python makes up for a C function differs from one version to the next.
    if not inspect.isfunction(inspect.unwrap(function)) and not has_own_signature(function):
        return ""
    parameters = list(inspect.signature(function).parameters.values())
    if skip and parameters and parameters[0].kind in POSITIONAL:
        del parameters[0]
    plain = [Parameter(p.name, p.kind, default=literal(p.default)) for p in parameters]
    return str(inspect.Signature(plain))


def has_own_signature(function):
    return getattr(function, "__text_signature__", None) and function.__doc__


def literal(default):
    if default is Parameter.empty:
        return default
    try:
        return Source(repr(ast.literal_eval(repr(default))))
    except (ValueError, SyntaxError):
        return Source("...")


def is_compatible(old, new):
    """Whether every use that `old` allowed still works, and means the same."""
    (old_kind, _, old_list), (new_kind, _, new_list) = old.partition("("), new.partition("(")
    if old_kind != new_kind:
        return (old_kind, new_kind) == ("read-only attribute", "attribute")
    if not old_list or not new_list:
        return not old_list
    before, after = parameters_of(old_list), parameters_of(new_list)
    places = [p for p in after if p.kind in POSITIONAL]
    kept = []
    for place, was in enumerate(before):
        if was.kind in VARIADIC:
            now = next((p for p in after if p.kind == was.kind), None)
            # A new positional parameter would take what used to go to *args.
            fits = was.kind == Parameter.VAR_KEYWORD or len(places) == place
        elif was.kind == Parameter.KEYWORD_ONLY:
            now = next((p for p in after if p.name == was.name), None)
            fits = now and now.kind in (was.kind, Parameter.POSITIONAL_OR_KEYWORD)
        else:
            now = places[place] if place < len(places) else None
            is_nameless = was.kind == Parameter.POSITIONAL_ONLY
            fits = now and (is_nameless or (now.name, now.kind) == (was.name, was.kind))
        if not (now and fits and was.default in (Parameter.empty, now.default)):
            return False
        kept.append(now.name)
    return all(p.name in kept or p.kind in VARIADIC or p.default != Parameter.empty for p in after)


def parameters_of(text):
    """The parameters in a recorded list. Their defaults are source text."""
    node = ast.parse(f"def f({text}: pass").body[0].args
    positional = [(a, Parameter.POSITIONAL_ONLY) for a in node.posonlyargs]
    positional += [(a, Parameter.POSITIONAL_OR_KEYWORD) for a in node.args]
    defaults = [None] * (len(positional) - len(node.defaults)) + node.defaults
    listed = [(*pair, default) for pair, default in zip(positional, defaults, strict=True)]
    listed.append((node.vararg, Parameter.VAR_POSITIONAL, None))
    named = zip(node.kwonlyargs, node.kw_defaults, strict=True)
    listed += [(a, Parameter.KEYWORD_ONLY, default) for a, default in named]
    listed.append((node.kwarg, Parameter.VAR_KEYWORD, None))
    return [
        Parameter(a.arg, kind, default=ast.unparse(default) if default else Parameter.empty)
        for a, kind, default in listed
        if a
    ]
