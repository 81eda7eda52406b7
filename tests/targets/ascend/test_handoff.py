"""What is refused before the vendor sees it, and what reaches the vendor's config."""

import pytest
import torch
from torch import fx

from fxvae.driver.plan import lower_rank
from fxvae.errors import CompilerError, OptionError
from fxvae.targets.ascend import compile_aclgraph, compile_ge
from tests.splitting import run_split
from tests.targets.ascend import engine
from tests.targets.ascend.lowering import lower, on_npu, trace
from tests.targets.ascend.standin import as_rank

aten, c10d = torch.ops.aten, torch.ops._c10d_functional


def one_call(op, *args, **kwargs):
    """The graph of ``op(x, *args)``, as if it came from a layer of a decoder."""
    graph = fx.Graph()
    x = graph.placeholder("x")
    y = graph.create_node("call_function", op, (x, *args), kwargs, name="culprit")
    y.meta["nn_module_stack"] = {"0": ("L['self'].decoder.conv_in", "Conv2d")}
    if getattr(op, "namespace", None) == "_c10d_functional":
        y = graph.call_function(c10d.wait_tensor.default, (y,))
    graph.output((y,))
    return fx.GraphModule({}, graph)


def npu(*shape, dtype=torch.float16):
    return on_npu([torch.empty(shape)], dtype)


@pytest.fixture
def group():
    with as_rank(1, 2) as name:
        yield name


@pytest.mark.parametrize("target", [compile_ge, compile_aclgraph])
def test_faults_are_refused_by_name(target, group):
    faults = {
        "empty buffer": (one_call(c10d.all_to_all_single.default, [32, 0], [0, 0], group), npu(0)),
        "point-to-point": (one_call(c10d.isend.default, 0, 0, group), npu(4)),
        "float64": (one_call(c10d.all_reduce.default, "sum", group), npu(4, dtype=torch.float64)),
        "channels-last": (
            one_call(aten.clone.default, memory_format=torch.channels_last),
            npu(1, 2, 3, 4),
        ),
    }
    for reason, (gm, inputs) in faults.items():
        with pytest.raises(CompilerError, match=f"culprit.* in decoder.conv_in.*{reason}"):
            target(gm, inputs, {})


def test_a_bias_that_ge_would_drop_is_refused():
    gm = one_call(torch.ops.npu.npu_fusion_attention.default)
    x, call, _ = gm.graph.nodes
    call.args = (x, x, x, 2, "BNSD", x)
    with pytest.raises(CompilerError, match=r"culprit.*drops its pse"):
        compile_ge(gm, npu(1, 2, 16, 16), {})


def test_indices_that_ge_would_get_wrong_are_refused():
    gm = trace(lambda x: aten.max_pool2d_with_indices(x, [2, 2])[1], torch.ones(1, 1, 4, 4))
    with pytest.raises(CompilerError, match="maxima in place of their indices"):
        compile_ge(gm, npu(1, 1, 4, 4), {})


def test_an_op_with_no_converter_is_named():
    with pytest.raises(CompilerError, match=r"culprit.*decoder.conv_in.*ascend_aclgraph"):
        compile_ge(one_call(aten.median.default), npu(4), {})


@torch.no_grad()
def test_noise_is_drawn_outside_ge_as_eager_draws_it():
    def noisy(x):
        torch.rand(3)  # Later draws depend on it.
        return x * torch.randn(x.shape[-2:]) + torch.rand_like(x.mT).mT + x.clone().normal_()

    x = torch.ones(1, 2, 5, 4)
    (planned,) = run_split(noisy, x, grid=1).partitions
    assert not any("Random" in kind for kind in lower(lower_rank(planned, 0), [x]).types)
    run = compile_ge(lower_rank(planned, 0), [x], {"debug.run_eagerly": True})
    torch.manual_seed(1)
    (actual,) = run(x)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, noisy(x))


def test_a_draw_that_reads_an_activation_is_refused():
    with pytest.raises(CompilerError, match=r"bernoulli in decoder.conv_in.*ascend_aclgraph"):
        compile_ge(one_call(aten.bernoulli.default), npu(4), {})


def test_options_reach_the_config():
    options = {"debug.run_eagerly": True, "experimental_config": {"remove_noop_ops": False}}
    config = lower(one_call(aten.neg.default), npu(4), options).config
    assert config.debug.run_eagerly.value == "1"
    assert config.experimental_config.remove_noop_ops.value == "0"


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (compile_ge, {"debug.run_eagerley": True}, "Did you mean 'debug.run_eagerly'"),
        (compile_ge, {"ge_config": {"oo_level": "O9"}}, "'ge_config.oo_level' cannot be 'O9'"),
        (compile_ge, {"debug": True}, "'debug' is a section"),
        (compile_aclgraph, {"force_eagre": True}, "Did you mean 'force_eager'"),
    ],
)
def test_bad_options_are_named(target, options, message):
    with pytest.raises(OptionError, match=message):
        target(one_call(aten.neg.default), npu(4), options)


def test_a_failure_inside_cann_is_a_compiler_error(monkeypatch, ge_log):
    monkeypatch.setenv(engine.REFUSED, "Neg")
    with pytest.raises(CompilerError, match=r"CANN could not compile(.|\n)*the op Neg"):
        compile_ge(one_call(aten.neg.default), [torch.ones(4, device="npu")], {})
