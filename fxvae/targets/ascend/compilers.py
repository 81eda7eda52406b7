"""Hand a rank's graph to one of the vendor's compilers.

A legal graph is already what AOTAutograd would give a forward compiler: functional, decomposed,
and annotated with fake tensors. So it goes straight to the vendor's forward compilers. A second
trace would only take time, and undo the choice of ops.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxvae._torch.distributed import functional_collectives
from fxvae._torch.inductor import as_compiler_of
from fxvae.errors import CompilerError, FxvaeError, OptionError
from fxvae.targets import Runner
from fxvae.targets.ascend import dialects, vendor
from fxvae.targets.ascend.legalize import Dialect, legalize
from fxvae.wording import spelling_hint


def compile_ge(gm: fx.GraphModule, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Runner:
    """Convert ``gm`` to a GE graph, which CANN compiles on the first call.

    ``options`` are fields of ``torchair.CompilerConfig``, as dotted names or nested mappings.
    """
    torchair = vendor.load_front_end("torchair")
    config = torchair.CompilerConfig()
    _configure(config, options)
    return _compile(gm, inputs, torchair_dialect(), torchair.get_compiler(config))


def torchair_dialect() -> Dialect:
    """GE's dialect, with the all-to-all that torchair converts. It needs torchair loaded."""
    theirs = {functional_collectives.all_to_all_single.default: vendor.all_to_all_decomposition()}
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
    # Without the clone, a replay overwrites the picture that the call before it returned.
    _configure(config, {"clone_output": True, **options})
    if any(x.device.type == "npu" for x in inputs):
        # Kernels for the private formats, which convolutions otherwise use, cannot be captured.
        vendor.load_torch_npu().npu.config.allow_internal_format = False
    return _compile(gm, inputs, dialects.aclgraph(), npugraph_ex.get_compiler(config))


def _compile(
    gm: fx.GraphModule, inputs: Sequence[Tensor], dialect: Dialect, compiler: Callable[..., Runner]
) -> Runner:
    legal = legalize(gm, inputs, dialect)
    with (
        _vendor_errors(f"{dialect.name} refused the graph"),
        torch.inference_mode(),
        as_compiler_of(legal.fake_mode),
        legal.fake_mode,
    ):
        compiled = legal.bind(compiler(legal.gm, list(legal.inputs)))

    def run(*args: Tensor) -> Sequence[Tensor]:
        with _vendor_errors(f"{dialect.name} could not build or run the graph"), torch.no_grad():
            return compiled(*args)

    return run


@contextlib.contextmanager
def _vendor_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (FxvaeError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CompilerError(
            f'{what}. Try the other Ascend compiler or compiler="eager", and report the output '
            f"of `fxvae check --device npu`. The vendor's message: {error}"
        ) from error


def _configure(config: Any, options: Mapping[str, Any], prefix: str = "") -> None:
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
