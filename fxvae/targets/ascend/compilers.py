"""Hand a rank's graph to one of the vendor's compilers.

A legal graph is already what AOTAutograd would give a forward compiler: functional, decomposed,
and annotated with fake tensors. So it goes straight to the vendor's forward compilers. A second
trace would only take time, and undo the choice of ops.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.errors import CompilerError, FxvaeError, OptionError
from fxvae.support._torch.dispatch import FakeTensor
from fxvae.support._torch.distributed import functional_collectives
from fxvae.support._torch.inductor import as_compiler_of
from fxvae.support.messages import spelling_hint
from fxvae.targets.ascend import dialects, graph_cache, torchair, vendor
from fxvae.targets.ascend.capturing import GraphPool, WeightWatch
from fxvae.targets.ascend.legalize import Dialect, LegalGraph, legalize
from fxvae.targets.ascend.noise import take_out_noise
from fxvae.targets.ascend.reloading import Reloading, groups_of
from fxvae.targets.ascend.streams import OnFirstStream
from fxvae.targets.target import RefusalError, Runner

#: With one of these, the user manages the memory of ACL graphs.
_POOL_OPTIONS = {"use_graph_pool", "reuse_graph_pool_in_same_fx"}
_BY_CANN = "CANN could not compile the graph"


def compile_ge(gm: fx.GraphModule, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Runner:
    """Convert ``gm`` to a GE graph, and have CANN compile it, unless the inputs are fake.

    If CANN compiled on the first call, that would be after the ranks' last sync. A rank that
    finished early would then wait for the others inside HCCL, which gives up after two minutes.

    ``options`` are fields of ``torchair.CompilerConfig``, as dotted names or nested mappings.
    """
    front_end = vendor.load_front_end("torchair")
    config = front_end.CompilerConfig()
    # Or each graph keeps its workspace between calls, and a memory limit would be no bound.
    config.experimental_config.memory_efficiency = True
    _configure(config, options)
    noise, inputs = take_out_noise(gm, inputs)
    legal = legalize(gm, inputs, torchair_dialect())
    with torchair.converting():
        compiled, run = _convert(legal, "ascend_ge", front_end.get_compiler(config))
    npus = list({x.device for x in inputs if x.device.type == "npu"})
    if torchair.graph_of(compiled) and not any(isinstance(x, FakeTensor) for x in inputs):
        # A call advances the generator.
        with _vendor_errors(_BY_CANN, RefusalError), torch.random.fork_rng(npus, device_type="npu"):
            local = torchair.take_over_loading(compiled, partial(run, *inputs))
        key = graph_cache.key_of(torchair.graph_of(compiled), config.as_dict()[1] | local)
        run = Reloading(partial(_load, compiled, run, key, local), groups_of(gm.graph))
    run = _vendor_errors("ascend_ge could not run the graph")(run)
    run = OnFirstStream(run, npus[0]) if npus else run
    return lambda *args: run(*args, *noise())


def _load(compiled: Any, run: Runner, key: str, options: Mapping[str, str]) -> Runner:
    graph = torchair.graph_of(compiled)
    with _vendor_errors(_BY_CANN, RefusalError):
        graph_cache.compile_cached(key, lambda cache: torchair.load(graph, {**options, **cache}))
    return run


def torchair_dialect() -> Dialect:
    """Return GE's dialect with torchair's own rewrite of all-to-all. This imports torchair."""
    theirs = {functional_collectives.all_to_all_single.default: torchair.all_to_all_decomposition()}
    dialect = dialects.ge()
    return dataclasses.replace(dialect, rewrites={**theirs, **dialect.rewrites})


def compile_aclgraph(
    gm: fx.GraphModule, inputs: Sequence[Tensor], options: Mapping[str, Any]
) -> Runner:
    """Prepare ``gm`` to be captured on the first call, and replayed on later ones.

    ``options`` are fields of ``npugraph_ex.CompilerConfig``.
    """
    npugraph_ex = vendor.load_front_end("npugraph_ex")
    config = npugraph_ex.CompilerConfig()
    # Without the clone, a replay overwrites the result that the call before it returned.
    settings, pool = {"clone_output": True, **options}, None
    if device := next((x.device for x in inputs if x.device.type == "npu"), None):
        # Kernels for the private formats, which convolutions otherwise use, cannot be captured.
        vendor.load_torch_npu().npu.config.allow_internal_format = False
        if settings["clone_output"] and not options.keys() & _POOL_OPTIONS:
            pool = GraphPool.on(device)
            settings |= {"use_graph_pool": pool.handle, "reuse_graph_pool_in_same_fx": False}
    _configure(config, settings)
    legal, compiler = legalize(gm, inputs, dialects.aclgraph()), npugraph_ex.get_compiler(config)
    run = Reloading(lambda: _convert(legal, "ascend_aclgraph", compiler)[1], groups_of(gm.graph))
    weights = WeightWatch(inputs)

    @_vendor_errors("ascend_aclgraph could not capture or run the graph")
    def replay(*args: Tensor) -> Sequence[Tensor]:
        weights.check(args)
        with pool.lock if pool else contextlib.nullcontext():
            return run(*args)

    return replay


def _convert(legal: LegalGraph, name: str, compiler: Callable[..., Runner]) -> tuple[Any, Runner]:
    """Return the vendor's object, and a runner with the inputs of the original graph."""
    with (
        _vendor_errors(f"{name} refused the graph", RefusalError),
        torch.inference_mode(),
        as_compiler_of(legal.fake_mode),
        legal.fake_mode,
    ):
        compiled = compiler(legal.gm, list(legal.inputs))
    return compiled, torch.no_grad()(legal.bind(compiled))


@contextlib.contextmanager
def _vendor_errors(what: str, kind: type[CompilerError] = CompilerError) -> Iterator[None]:
    """Turn the vendor's exceptions into a ``CompilerError``. It also works as a decorator."""
    try:
        yield
    except (FxvaeError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise kind(
            f'{what}. Try the other Ascend compiler or compiler="eager", and report the output '
            f"of `fxvae check --device npu`. The vendor's message: {error}"
        ) from error


def _configure(config: Any, options: Mapping[str, Any], prefix: str = "") -> None:
    """Set fields of the vendor's config from dotted names or nested mappings."""
    for name, value in options.items():
        field, _, rest = str(name).partition(".")
        path = prefix + field
        fields = list(getattr(config, "__dict__", ()))
        if field not in fields:
            hint = spelling_hint(path, (prefix + each for each in fields))
            raise OptionError(f"compiler_options: the vendor's config has no {path!r}.{hint}")
        section = getattr(config, field)
        if rest or hasattr(section, "as_dict"):
            inner = {rest: value} if rest else value
            if not isinstance(inner, Mapping):
                raise OptionError(f"compiler_options: {path!r} is a section; give it a mapping.")
            _configure(section, inner, f"{path}.")
            continue
        try:
            setattr(config, field, value)
        except (ValueError, TypeError, OSError) as error:
            raise OptionError(f"compiler_options: {path!r} cannot be {value!r}. {error}") from error
