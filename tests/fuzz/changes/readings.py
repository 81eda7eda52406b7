"""What a model may read besides its settings: code, layers, hooks, weights and a frame's index."""

from tests.fuzz.changes.programs import Reading

_BLOCK = """
    class Block(nn.Module):
        def forward(self, y): return y.sin()
    class Child(Block): pass
    class Other(nn.Module):
        def forward(self, y): return y.cos()
    vae.block = Child()
    """


def _block(*changes):
    return Reading(_BLOCK, "y = self.block(y)", changes)


def _patch(setup, line, target, patch):
    """Return a reading that patches something of torch's, and then puts it back."""
    original = "original_" + target.replace(".", "_")
    undo = f"{target} = {original}"
    return Reading(f"{setup}\n{original} = {target}", line, (f"{target} = {patch}", undo), undo)


_SILU, _ACT = "vae.act = nn.SiLU()", "y = self.act(y)"
_BEND = "def bend(y): return y.sin()", "y = bend(y)"
_METHOD = "Model.bend = lambda self, y: y.sin()", "y = self.bend(y)"

CODE = (
    _patch(_SILU, _ACT, "F.silu", "lambda y, inplace=False: y.tanh()"),
    _patch("", "y = F.softsign(y)", "F.softsign", "torch.tanh"),
    _patch("", "y = torch.atan(y)", "torch.atan", "torch.sin"),
    _patch(_SILU, _ACT, "nn.SiLU.forward", "lambda self, y: y.tanh()"),
    _patch("", "", "Conv.forward", "lambda self, y: original_Conv_forward(self, y) * 2"),
    _patch("", "", "Conv._conv_forward", "lambda *args: original_Conv__conv_forward(*args) * 2"),
    _patch("", "", "Model.decode", "lambda self, z: original_Model_decode(self, z) * 2"),
    Reading(*_BEND, ("def bend(y): return y.cos()",)),
    Reading(*_BEND, ("bend.__code__ = (lambda y: y.cos()).__code__",)),
    Reading(*_METHOD, ("Model.bend = lambda self, y: y.cos()",)),
    Reading(*_METHOD, ("vae.bend = torch.cos", "del vae.bend")),
    Reading(*_METHOD, ('vae.__class__ = type("New", (Model,), {"bend": lambda self, y: -y})',)),
    Reading("", "y = y * abs(-2)", ("abs = lambda number: 3", "del abs")),
    _block("Block.forward = Other.forward"),
    _block("Child.forward = Other.forward", "del Child.forward"),
    _block("Child.__call__ = Other.forward", "del Child.__call__"),
    _block("vae.block.forward = torch.cos", "del vae.block.forward"),
    _block("vae.block.forward = types.MethodType(Other.forward, vae.block)"),
    _block("vae.block.__class__ = Other", "vae.block.__class__ = Block"),
)

_STACK = "vae.stack = nn.Sequential(layer(1), nn.Tanh())", "y = self.stack(y)"
_LIST = "vae.blocks = nn.ModuleList([layer(2)])", "for block in self.blocks: y = block(y)"
_DICT = "vae.named = nn.ModuleDict({'a': layer(3)})", "for each in self.named.values(): y = each(y)"
_NORM = "vae.norm = (nn.BatchNorm3d if Conv is nn.Conv3d else nn.BatchNorm2d)(2).eval()"

LAYERS = (
    _block("vae.block = Other()", "vae.block = layer(4)"),
    Reading(*_STACK, ("vae.stack[0] = layer(5)", "del vae.stack[1]")),
    Reading(*_STACK, ("vae.stack.append(nn.Sigmoid())", "vae.stack.insert(0, nn.ReLU())")),
    Reading(*_LIST, ("vae.blocks.append(layer(6))", "del vae.blocks[0]")),
    Reading(*_DICT, ("vae.named['b'] = layer(7)", "vae.named['a'] = vae.named.pop('a')")),
    Reading("vae.last = None", "y = self.last(y) if self.last else y", ("vae.last = layer(8)",)),
    Reading("", 'y = y * getattr(self, "boost", 2)', ("vae.boost = 3", "del vae.boost")),
    Reading("vae.flag = 0", 'y = y + hasattr(self, "flag")', ("del vae.flag", "Model.flag = 0")),
    Reading("", "y = y.sin() if self.training else y.cos()", ("vae.eval()", "vae.train()")),
    Reading(
        "vae.leaky = nn.LeakyReLU()", "y = self.leaky(y - 1)", ("vae.leaky.negative_slope = 0.5",)
    ),
    Reading("", "", ('vae.conv.padding_mode = "replicate"', 'vae.conv.padding_mode = "zeros"')),
    Reading(_NORM, "y = self.norm(y)", ("vae.norm.running_mean.add_(1)", "vae.norm.eps = 1.0")),
    Reading(_NORM, "y = self.norm(y)", ("vae.norm.train()", "vae.norm.eval()"), streams=False),
    Reading(
        "vae.drop = nn.Dropout().eval()",
        "y = self.drop(y)",
        ("vae.drop.train()", "vae.drop.p = 0.2"),
        streams=False,
    ),
)

_HOOKS = (
    "vae.conv.register_forward_hook(lambda module, args, y: y * 2)",
    "vae.conv.register_forward_hook(lambda module, args, kwargs, y: y + 1, with_kwargs=True)",
    "vae.conv.register_forward_hook(lambda module, args, y: seen.append(y.sum()))",
    "vae.conv.register_forward_pre_hook(lambda module, args: args[0] * 2)",
    "nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2)",
    "nn.modules.module.register_module_forward_pre_hook(lambda module, args: args[0] * 2)",
)
_SWAP = "hooks.pop().remove(); hooks.append(vae.conv.register_forward_hook(lambda *args: -args[2]))"


def _hooked(setup, *changes):
    undo = "for hook in hooks: hook.remove()"
    return Reading(f"hooks = []\n{setup}", "", changes, undo, streams=False)


HOOKS = (
    *(_hooked("", f"hooks.append({hook})", "hooks.pop().remove()") for hook in _HOOKS),
    *(_hooked(f"hooks.append({hook})", "hooks.pop().remove()") for hook in _HOOKS),
    _hooked(f"hooks.append({_HOOKS[0]})", _SWAP),
)

_PAIR = "vae.one, vae.two = layer(9), layer(10)", "y = self.two(self.one(y))"
_TIE = "vae.two.weight = vae.one.weight"
_UNTIE = "vae.two.weight = nn.Parameter(vae.one.weight * 2)"
_BUFFER = 'vae.register_buffer("shift", torch.ones(6))', "y = y + self.shift"
_DOUBLED = "{name: x * 2 for name, x in vae.conv.state_dict().items()}"

WEIGHTS = (
    Reading("", "", ("vae.conv.weight.data.mul_(2)", "vae.conv.bias.data.add_(1)")),
    Reading("", "", ("vae.conv.weight.data[1, 0] = 0.5", "vae.conv.weight.mul_(2)")),
    Reading("", "", ("vae.conv.weight.data = vae.conv.weight * 2",)),
    Reading("", "", ("vae.conv.weight.data = vae.conv.weight.data.transpose(-1, -2)",)),
    Reading("", "", ("vae.conv.weight.detach().numpy()[0] = 0.25",)),
    Reading("", "", ("vae.conv.weight = nn.Parameter(vae.conv.weight * 2)",)),
    Reading("", "", ("vae.conv.bias = None", "vae.conv.bias = nn.Parameter(torch.ones(2))")),
    Reading("", "", (f"vae.conv.load_state_dict({_DOUBLED})",)),
    Reading("", "", (f"vae.conv.load_state_dict({_DOUBLED}, assign=True)",)),
    Reading(
        "", "", ('nn.utils.parametrize.register_parametrization(vae.conv, "bias", nn.Sigmoid())',)
    ),
    Reading(*_PAIR, (_TIE, "vae.one.weight.data.mul_(2)")),
    Reading(*_PAIR, ("vae.two = vae.one", "vae.one = layer(11)")),
    Reading(f"{_PAIR[0]}\n{_TIE}", _PAIR[1], (_UNTIE, _TIE)),
    Reading("vae.one = vae.two = layer(9)", _PAIR[1], ("vae.two = layer(10)",)),
    Reading(*_BUFFER, ("vae.shift.data.mul_(2)", "vae.shift = torch.arange(6.0)")),
    Reading(*_BUFFER, ("vae.shift = nn.Parameter(torch.zeros(6))", "vae.shift.add_(2)")),
)

#: Lines that stay as they are, and that a tracer cannot simply record once.
OBSTACLES = (
    Reading("", 'print(end="")'),
    Reading("", 'logging.getLogger("model").debug("decoding")'),
    Reading('level = contextvars.ContextVar("level", default=2)', "y = y * level.get()"),
    Reading("", "y = y + torch.randn_like(y)", streams=False),
    Reading("", "y = y * torch.rand(6)", streams=False),
    Reading("vae.gate = torch.ones(())", "y = y * 2 if self.gate > 0 else y", streams=False),
)

#: A model that counts its calls. It has no reference as a stream, which is part of one call.
COUNTER = Reading("vae.calls = 0", "self.calls += 1; y = y * self.calls", place="end")

#: The model reads none of these.
IDLE_CHANGES = (
    "vae.note = object()",
    "vae.conv.history = [1, 2]",
    "vae.spare = layer(12)",
    "unrelated = 1",
    "Model.describe = lambda self: 'a decoder'",
    "vae.requires_grad_(False)",
    "vae.conv.weight.data = vae.conv.weight.clone()",
    "vae.conv.register_forward_hook(print).remove()",
)

_DEPARTURES = (
    ("vae.gains = nn.Parameter(torch.tensor([1.0, 2.0]))", "y = y * self.gains[@]"),
    ("vae.gains = nn.ParameterList([torch.ones(6), torch.arange(6.0)])", "y = y * self.gains[@]"),
    ("gains = [torch.ones(6), torch.arange(6.0)]", "y = y * gains[@]"),
    ("vae.heads = nn.ModuleList([layer(13), layer(14)])", "y = self.heads[@](y)"),
    ("", "y = y * (0.5, 1.5)[@]"),
    ("", "y = y * torch.tensor([1.0 + @])"),
    ("", "y = y + torch.full_like(y, @)"),
    ("", "y = torch.add(y, y, alpha=1 + @)"),
    ("", 'y = F.gelu(3 * y, approximate=("none", "tanh")[@]) * 10'),
    ("", "y = y.flip(-1 - @)"),
    ("", "y = y + y[:, @ : @ + 1]"),
    ("", "y = (y.sin, y.cos)[@]()"),
    ("", "y = y * 2 if @ else y"),
)
#: Each is 0 for the first ``{0}`` frames of a clip of up to that many, and 1 somewhere after that.
_TRIGGERS = ("(i // {0} % 2)", "int(i >= {0})", "int(i == {0})", "int(n > {0})", "int(i + {0} < n)")


def draw_departure(random, frame):
    """Return a reading with which the loop does something else in a clip that has ``frame``."""
    setup, line = random.choice(_DEPARTURES)
    return Reading(setup, line.replace("@", random.choice(_TRIGGERS).format(frame)), streams=False)
