"""The names, calls, options and flags that the manual shows. Users' programs depend on them.

Additions pass. To remove or rename one, change it here, and give the way out in CHANGELOG.md.
"""

import inspect
import pkgutil

import pytest
import torch

import fxvae
from fxvae.cli import main

#: Each function, with the number of positional arguments and the keywords that the manual passes.
CALLS = {
    "parallelize": (1, "methods devices leader_computes max_queued grid"),
    "observe": (0, "on_progress"),
    "explain": (2, "world_size grid"),
    "simulate": (2, "world_size grid"),
    "diff": (2, "world_size against numeric tolerance grid"),
    "export": (3, "world_size grid"),
    "load": (1, "group weights device warm_up timeout"),
    "register_rule": (1, ""),
    "Local": (0, "whole halo"),
    "Handle.warm_up": (2, "method"),
    "Handle.tune": (2, "method budget on_progress"),
    "Handle.submit": (2, "method"),
    "Handle.stream": (1, "method dim"),
    "Handle.frames": (2, "method"),
    "Stream.decode": (2, ""),
    "Stream.encode": (2, ""),
    "Diff.select": (1, "stages rank module rewrite fold"),
    "Diff.to_text": (1, "color"),
    "compat.set_vae_patch_parallel": (3, "fa_layout decoder_decode all_pp_group_ranks"),
    "compat.VAE_patch_parallel": (0, ""),
    "compat.get_vae_patch_parallel": (0, ""),
    "compat.parallelize_decoder": (2, "grid"),
    "compat.parallelize_encoder": (2, "grid"),
    "compat.maybe_wrap_vae_decode_with_patch_parallelism": (
        1,
        "vae_patch_parallel_size group_getter",
    ),
}
#: Each class of error, and its subclasses.
ERRORS = {
    ValueError: "OptionError InputError",
    UserWarning: "FxvaeWarning",
    fxvae.FxvaeError: "OptionError InputError CaptureError UnsupportedOpError PlanError "
    "CompilerError GroupError QueueFullError",
    fxvae.OptionError: "MemoryLimitError",
    fxvae.InputError: "ArtifactError",
    fxvae.GroupError: "MismatchError MissingRankError RankFailedError",
}
#: What a plan has both as attributes and as keys of its data.
FIGURES = """grid world_size graphs work work_share collectives bytes_received peak_memory seconds
    rewrites warnings winograd prepared_weights kernels graph_breaks sharded_state"""
MODEL_FLAGS = "--model --config --dtype --size --frames"
FLAGS = {
    "decode": f"{MODEL_FLAGS} -o --device --check --seed --unscaled --key --fps",
    "encode": f"{MODEL_FLAGS} -o --device --check --seed --unscaled",
    "plan": f"{MODEL_FLAGS} --encode --nodes --json",
    "export": f"{MODEL_FLAGS} -o --device --encode",
    "diff": f"{MODEL_FLAGS} --encode --html --json --stages --rank --against --module --rewrite "
    "--no-fold --color --numeric --tolerance",
    "bench": f"{MODEL_FLAGS} --encode --tune --json --device --devices --seed",
    "check": "--model --dtype --size --frames --device",
}
OPTION_FLAGS = """--ranks --grid --compiler --compiler-option --strided-conv --no-optimize
    --on-unsupported --exchange --split-dims --inputs --state --timeout --memory-limit --strategy
    --margin --tiles --max-ranks --hide-exchanges --hardware --shapes --weight-cache
    --convolution --device-graphs"""
OPTIONS = {
    "grid": ["auto", (1, 1)],
    "group": [None],
    "compiler": ["auto", "eager", "inductor", "ascend_ge", "ascend_aclgraph", print],
    "compiler_options": [{}],
    "shapes": ["generic", "static"],
    "weight_cache": ["checked", "frozen", "off"],
    "device_graphs": ["auto", True, False],
    "convolution": ["auto", "direct", "winograd"],
    "strided_conv": ["auto", "channel_split", "halo"],
    "optimize": [True, False],
    "on_unsupported": ["gather", "error"],
    "exchange": ["all_to_all", "all_gather"],
    "split_dims": [(-2, -1), (1, 2), (1,)],
    "output": ["all", "first", "local"],
    "inputs": ["check", "broadcast", "trust"],
    "state": ["whole", "sharded"],
    "timeout": [600, 0.5],
    "memory_limit": ["auto", None, "min", 2**30, "8GiB"],
    "strategy": ["exact", "overlap"],
    "margin": [8],
    "tiles": ["auto", "share", "cut"],
    "max_ranks": [None, 1, "auto"],
    "hide_exchanges": ["auto", True, False],
    "hardware": ["auto", "cpu", "accelerator", {"latency": 2e-4}],
}


def lacking(names, owner):
    return [name for name in names.split() if not hasattr(owner, name)]


def test_functions_take_their_arguments():
    for name, (positional, keywords) in CALLS.items():
        signature = inspect.signature(pkgutil.resolve_name(f"fxvae:{name}"))
        signature.bind(*[None] * positional, **dict.fromkeys(keywords.split()))
        assert set(keywords.split()) - {"grid", "timeout"} <= set(signature.parameters), name


def test_errors_are_caught_by_their_kind():
    for base, names in ERRORS.items():
        assert not [name for name in names.split() if not issubclass(getattr(fxvae, name), base)]


def test_handles_and_streams_have_their_members():
    assert not lacking("was_split explanation serve remove __enter__", fxvae.Handle)
    assert not lacking("reset close state_bytes __enter__", fxvae.Stream)
    assert not lacking("was_split explanation", fxvae.Observation())


def test_reports_have_their_figures():
    call = (lambda x: x.sin()), torch.ones(1, 1, 4, 4)
    plan, report = (inspect_(*call, world_size=2) for inspect_ in (fxvae.explain, fxvae.diff))
    assert not lacking(f"{FIGURES} notes table", plan)
    assert set(plan.to_dict()) >= {*FIGURES.split(), "nodes"}
    assert not lacking("divergence to_html to_json", fxvae.Diff)
    data = report.to_dict()
    assert data["format"] == 1
    assert set(data) >= {"title", "inputs", "view", "variants", "nodes", "pictures", "legend"}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_take_their_values(name):
    for value in OPTIONS[name]:
        with pytest.raises(fxvae.InputError, match="Expected a function"):  # Options come first.
            fxvae.explain(None, world_size=1, **{name: value})


@pytest.mark.parametrize("command", FLAGS)
def test_commands_take_their_flags(command):
    flags = main.commands[command].params
    spellings = {each for flag in flags for each in (*flag.opts, *flag.secondary_opts)}
    assert spellings >= {*FLAGS[command].split(), *OPTION_FLAGS.split()}
