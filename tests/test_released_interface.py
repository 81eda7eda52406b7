"""Checks that the interface of the release, commit 8b4b389, is still there.

released_interface.json lists what the release offered. Additions pass. Removals, renames and
incompatible signatures fail. The file is the output of this module, run on the release itself:

    mkdir release && git archive 8b4b389 | tar -x -C release
    PYTHONPATH=release python tests/test_released_interface.py > tests/released_interface.json
"""

import ast
import dataclasses
import importlib
import inspect
import itertools
import json
import pkgutil
import tempfile
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL

import fxvae
from fxvae.cli import main
from fxvae.debug.nodes import REWRITES
from fxvae.options import CHOICES, Options

MODULES = ("fxvae", "fxvae.compat", "fxvae.errors", "fxvae.options", "fxvae.aot.reader")
PROTOCOLS = ("__call__", "__enter__", "__exit__")
#: Each of these is offered to every option, to find the values that it allows.
VALUES = (
    *(None, True, False, 0, 2, 0.5, "8GiB", (2,), (1, 2), [2, 1], {}, {"latency": 0.001}, len),
    *sorted({"cpu", "accelerator", *itertools.chain(*CHOICES.values())}),
)
#: JSON objects whose keys are data, such as the names of weights.
KEYED_BY_DATA = ("rewrites", "weights", "config", "attributes", "defaults", "versions")
#: Defaults that are written differently now, and mean the same for every call that worked before.
#: In warm_up, None means decode if that method is split.
EQUIVALENT_DEFAULTS = {("fxvae.Handle.warm_up", "method='decode'"): "method=None"}


def public_names(module):
    """Return the module's ``__all__``, or else the public names that it defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    names = []
    for node in ast.parse(inspect.getsource(module)).body:
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                names.append(name)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                names.append(name)
    return [name for name in names if not name.startswith("_")]


def public_objects():
    """Yield each public object once, with the first of its public paths."""
    seen = {}
    for module in map(importlib.import_module, MODULES):
        for name in public_names(module):
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            if seen.setdefault(id(value), path) == path:
                yield path, value


def own_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("fxvae")]


def members(cls):
    """Return the public attributes, fields and methods that fxvae gives a class."""
    scopes = [(*vars(base), *inspect.get_annotations(base)) for base in own_classes(cls)]
    names = set(itertools.chain(*scopes))
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def parameters(function):
    """Return the parameters as source code writes them, without annotations."""
    found = inspect.signature(function).parameters.values()
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in found])
    pieces = []
    for piece in str(plain)[1:-1].split(", "):
        if pieces and pieces[-1].count("(") > pieces[-1].count(")"):  # Inside a tuple.
            pieces[-1] += f", {piece}"
        elif piece:
            pieces.append(piece)
    return pieces


def entry_points():
    project = tomllib.loads((Path(fxvae.__file__).parents[1] / "pyproject.toml").read_text())
    return {"scripts": project["project"]["scripts"], **project["project"]["entry-points"]}


def survey_names():
    for module in map(importlib.import_module, MODULES):
        yield module.__name__, public_names(module)
    for path, value in public_objects():
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"{path} is a", [base.__name__ for base in value.__mro__[1:-2]]
        elif inspect.isclass(value):
            yield f"{path} has", members(value)
    yield "fxvae.MemoryLimitError has", list(vars(fxvae.MemoryLimitError("")))
    for group, points in entry_points().items():
        working = {name: path for name, path in points.items() if pkgutil.resolve_name(path)}
        yield f"entry points in {group}", [f"{name} = {path}" for name, path in working.items()]
    yield "rewrites", list(REWRITES)


def survey_signatures():
    for path, value in public_objects():
        if inspect.isfunction(value):
            yield path, parameters(value)
        elif inspect.isclass(value):
            if inspect.isfunction(value.__init__):
                yield path, parameters(value)
            for name in members(value):
                if inspect.isfunction(method := getattr(value, name, None)):
                    yield f"{path}.{name}", parameters(method)
    for name, path in entry_points()["torch_dynamo_backends"].items():
        yield name, parameters(pkgutil.resolve_name(path))


def survey_options():
    for option in dataclasses.fields(Options):
        facts = [f"default {getattr(Options(), option.name)!r}"]
        for value in VALUES:
            try:
                parsed = getattr(Options.parse({option.name: value}), option.name)
            except fxvae.OptionError:
                continue
            facts.append(repr(value) if parsed == value else f"{value!r} means {parsed!r}")
        yield option.name, facts


def survey_flags():
    for title, command in {"fxvae": main, **main.commands}.items():
        for flag in command.params:
            info = flag.to_info_dict()
            facts = [*info["opts"][1:], *info["secondary_opts"]]
            if not info["required"]:
                facts.append(f"default {info['default']!r}")
            facts.append("switch" if info.get("is_flag") else "takes a value")
            if info["multiple"]:
                facts.append("repeats")
            facts += info["type"].get("choices", ())
            if (flag.metavar or "").startswith("[") and "|" in flag.metavar:
                facts += flag.metavar.strip("[]").split("|")
            is_argument = info["param_type_name"] == "argument"
            yield f"{title} {'ARGUMENT' if is_argument else info['opts'][0]}", facts


@torch.library.custom_op("released_interface::blur", mutates_args=())
def blur(x: torch.Tensor) -> torch.Tensor:
    return F.avg_pool2d(x, 3, 1, 1)


blur.register_fake(torch.empty_like)


def survey_json():
    def smooth(x):
        return blur(F.avg_pool2d(x, 3, 1, 1))

    # The rule lacks its halo, so that the diff holds a divergence.
    fxvae.register_rule("released_interface::blur")(lambda x: fxvae.Local())
    x = torch.arange(64.0).view(1, 1, 8, 8)
    documents = {
        "explain": fxvae.explain(smooth, x, world_size=2).to_dict(),
        "diff": fxvae.diff(smooth, x, world_size=2, numeric=True).to_dict(),
    }
    vae = AutoencoderKL(block_out_channels=(4,), norm_num_groups=1, mid_block_add_attention=False)
    with tempfile.TemporaryDirectory() as name:
        examples = [torch.zeros(1, 4, 4, 4)]
        folder = fxvae.export(vae.eval().decode, examples, Path(name, "vae"), world_size=1)
        documents["manifest"] = json.loads((folder / "manifest.json").read_text())
    keys = defaultdict(set)
    for path, document in documents.items():
        collect_keys(document, path, keys)
    return ((path, sorted(names)) for path, names in keys.items())


def collect_keys(value, path, keys):
    if isinstance(value, list | tuple):
        for item in value:
            collect_keys(item, f"{path}[]", keys)
    elif isinstance(value, dict):
        for name, item in value.items():
            if path.endswith(KEYED_BY_DATA):
                collect_keys(item, f"{path}.*", keys)
            else:
                keys[path].add(name)
                collect_keys(item, f"{path}.{name}", keys)


SURVEYS = {
    "names": survey_names,
    "signatures": survey_signatures,
    "options": survey_options,
    "flags": survey_flags,
    "json": survey_json,
}


def accepts_same_calls(released, current):
    """Whether ``current`` differs only by optional parameters that move no released one."""

    def split(signature):
        end = next((i for i, each in enumerate(signature) if each[0] == "*"), len(signature))
        return signature[:end], set(signature[end:]) - {"*"}

    (old_positional, old_rest), (positional, rest) = split(released), split(current)
    extra_positional = positional[len(old_positional) :]
    had_varargs = any(each[0] == "*" and each[1] != "*" for each in old_rest)
    return (
        positional[: len(old_positional)] == old_positional
        and not (had_varargs and extra_positional)
        and old_rest <= rest
        and all("=" in each or each[0] == "*" for each in (*extra_positional, *rest - old_rest))
    )


@pytest.mark.parametrize("section", SURVEYS)
def test_nothing_released_is_gone(section):
    released = json.loads(Path(__file__).with_name("released_interface.json").read_text())[section]
    current = dict(SURVEYS[section]())
    broken = []
    for subject, facts in released.items():
        if subject not in current:
            broken.append(f"{subject} is gone")
        elif section == "signatures":
            expected = [EQUIVALENT_DEFAULTS.get((subject, each), each) for each in facts]
            if not accepts_same_calls(expected, current[subject]):
                broken.append(f"{subject} took {facts}, and now takes {current[subject]}")
        elif lost := [fact for fact in facts if fact not in current[subject]]:
            broken.append(f"{subject} lost {lost}")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        (lambda x, y=1, new=0, *, z=2, newer=0, **more: 0, True),
        (lambda renamed, y=1, *, z=2: 0, False),
        (lambda x, new=0, y=1, *, z=2: 0, False),
        (lambda x, y=0, *, z=2: 0, False),
        (lambda x, y=1, *, z=2, required: 0, False),
        (lambda x, y=1: 0, False),
    ],
    ids=["extended", "renamed", "shifted", "other default", "newly required", "removed"],
)
def test_a_signature_may_only_gain_optional_parameters(current, is_compatible):
    released = parameters(lambda x, y=1, *, z=2: 0)
    assert accepts_same_calls(released, parameters(current)) == is_compatible


if __name__ == "__main__":
    sections = []
    for title, survey in SURVEYS.items():
        lines = [f"    {json.dumps(subject)}: {json.dumps(facts)}" for subject, facts in survey()]
        sections.append(f'  "{title}": {{\n' + ",\n".join(lines) + "\n  }")
    print("{\n" + ",\n".join(sections) + "\n}")
