"""Draws a setting: a value of any type, inside any containers, kept in any place."""

from textwrap import dedent
from typing import NamedTuple

from tests.fuzz.changes.programs import Reading


class Value(NamedTuple):
    old: str
    new: str
    #: The model's line. Here and below, ``@`` stands for the value.
    line: str
    #: Makes the old one act as the new one, in place.
    mutation: str = ""
    needs: str = ""


class Container(NamedTuple):
    make: str
    get: str
    is_mutable: bool = True
    needs: str = ""


class Place(NamedTuple):
    """``NAME`` stands for the setting's name."""

    define: str
    #: How the model gets the value. Other code writes ``vae`` for ``self``.
    get: str
    set: str


_CHOOSES = "y = y.sin() if {} else y.cos()".format
_MODE = 'Mode = enum.Enum("Mode", "SOFT HARD")'
_SCALED = "def scaled(y, by): return y * by"

VALUES = (
    Value("0.5", "1.5", "y = y * @"),
    Value("2", "3", "y = y * @"),
    Value("-1", "-2", "y = y * @"),  # Their hashes are equal.
    Value("1", "1.0", _CHOOSES("isinstance(@, int)")),  # These are equal.
    Value("1", "2", "y = y.roll(@, -1)"),
    Value("True", "False", _CHOOSES("@")),
    Value("None", "0.5", _CHOOSES("@ is None")),
    Value('"sin"', '"cos"', "y = getattr(torch, @)(y)"),
    Value('b"soft"', 'b"hard"', _CHOOSES('@ == b"soft"')),
    Value("torch.sin", "torch.tanh", "y = @(y)"),
    Value("min", "max", "y = y * @(0.5, 1.5)"),
    Value("(lambda y: y * 2)", "(lambda y: y * 3)", "y = @(y)"),
    Value("nn.Tanh()", "nn.Sigmoid()", "y = @(y)"),
    Value("torch.float32", "torch.float64", _CHOOSES("@ == torch.float32")),
    Value("slice(0, 1)", "slice(1, 2)", "y = y + y[:, @]"),
    Value("Mode.SOFT", "Mode.HARD", _CHOOSES("@ is Mode.SOFT"), needs=_MODE),
    Value('{"a"}', '{"a", "b"}', _CHOOSES('"b" in @'), '@.add("b")'),
    Value("frozenset([1])", "frozenset([2])", _CHOOSES("1 in @")),
    Value("[0.5]", "[0.5, 1.0]", "y = y * sum(@)", "@.append(1.0)"),
    Value("{}", '{"gain": 3}', 'y = y * @.get("gain", 2)', "@.update(gain=3)"),
    Value("dict(a=2, b=3)", "dict(b=3, a=2)", "y = y * [*@.values()][0]", '@["a"] = @.pop("a")'),
    Value("np.float32(0.5)", "np.float32(1.5)", "y = y * float(@)"),
    Value("np.float64(0.5)", "np.float64(1.5)", "y = y * @"),
    Value("np.bool_(True)", "np.bool_(False)", _CHOOSES("@")),
    Value("np.ones(6, 'f')", "np.full(6, 2, 'f')", "y = y * torch.from_numpy(@)", "@.fill(2)"),
    Value("np.ones(2)", "np.full(2, 2.0)", "y = y * float(@[1])", "@.fill(2)"),
    Value("torch.tensor(0.5)", "torch.tensor(1.5)", "y = y * @", "@.data.add_(1)"),
    Value("torch.ones(6)", "torch.arange(6.0)", "y = y * @", "@.copy_(torch.arange(6))"),
    Value("torch.ones(6)", "torch.arange(6.0)[:, None]", "y = y * @"),
    Value(
        "functools.partial(scaled, by=2)",
        "functools.partial(scaled, by=3)",
        "y = @(y)",
        "@.keywords.update(by=3)",
        _SCALED,
    ),
)

_CONFIG = """
    @dataclasses.dataclass
    class Config:
        value: object
    """
_FROZEN = """
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        value: object
    """
_SLOTS = """
    class Slots:
        __slots__ = ("value",)
        def __init__(self, value): self.value = value
    """
_PROPERTY = """
    class Property:
        def __init__(self, value): self._value = value
        @property
        def value(self): return self._value
        @value.setter
        def value(self, value): self._value = value
    """

CONTAINERS = (
    Container("[0, @]", "[1]"),
    Container("(@,)", "[0]", is_mutable=False),
    Container('{"key": @}', '["key"]'),
    Container("collections.OrderedDict(key=@)", '["key"]'),
    Container("collections.deque([@])", "[0]"),
    Container("types.SimpleNamespace(value=@)", ".value"),
    Container("Pair(0, @)", ".value", False, 'Pair = collections.namedtuple("Pair", "key value")'),
    Container("Config(@)", ".value", needs=_CONFIG),
    Container("Frozen(@)", ".value", False, _FROZEN),
    Container("Slots(@)", ".value", needs=_SLOTS),
    Container("Property(@)", ".value", needs=_PROPERTY),
)

_CLOSURE = """
    def enclose_NAME(value):
        def put(new):
            nonlocal value
            value = new
        return (lambda: value), put
    vae.NAME, set_NAME = enclose_NAME(@)
    """
_ATTRIBUTE = Place("vae.NAME = @", "self.NAME", "vae.NAME = @")

PLACES = (
    *[_ATTRIBUTE] * 4,
    Place("vae.conv.NAME = @", "self.conv.NAME", "vae.conv.NAME = @"),
    Place("NAME = @", "NAME", "NAME = @"),
    Place("Model.NAME = [@]", "self.NAME[0]", "Model.NAME = [@]"),
    Place("Model.NAME = [@]", "self.NAME[0]", "vae.NAME = [@]"),  # The instance hides the class's.
    Place("class NAME: value = @", "NAME.value", "NAME.value = @"),
    Place('NAME = types.ModuleType("NAME")\nNAME.value = @', "NAME.value", "NAME.value = @"),
    Place("def NAME(): pass\nNAME.value = @", "NAME.value", "NAME.value = @"),
    Place(_CLOSURE, "self.NAME()", "set_NAME(@)"),
    Place("def NAME(value=@): return value", "NAME()", "NAME.__defaults__ = (@,)"),
    Place("def NAME(*, value=@): return value", "NAME()", 'NAME.__kwdefaults__["value"] = @'),
    Place('NAME = contextvars.ContextVar("NAME", default=@)', "NAME.get()", "NAME.set(@)"),
)


def draw_setting(random, name):
    depth = random.choices((0, 1, 2, 7), (8, 6, 2, 1))[0]
    containers = random.choices(CONTAINERS, k=depth)
    place, value = random.choice(PLACES), random.choice(VALUES)
    # The first change replaces the value, or any container round it, or else mutates the value.
    levels = [0, *(level for level, each in enumerate(containers, 1) if each.is_mutable)]
    level = None if value.mutation and random.random() < 0.6 else random.choice(levels)
    return setting(name, place, containers, value, level)


def setting(name, place, containers, value, level):
    """Return a reading that changes inside ``level`` containers, or in place, and then back."""
    define, get, set_ = (dedent(each).replace("NAME", name) for each in place)

    def path(level):
        return get + "".join(each.get for each in containers[:level])

    def wrapped(code, level):
        for container in reversed(containers[level:]):
            code = container.make.replace("@", code)
        return code

    def assignment(code, level):
        target = f"{path(level)} = @".replace("self.", "vae.") if level else set_
        return target.replace("@", wrapped(code, level))

    whole = path(len(containers))
    if level is None:
        change = value.mutation.replace("@", whole.replace("self.", "vae."))
    else:
        change = assignment(value.new, level)
    needs = dict.fromkeys(dedent(each.needs) for each in (value, *containers))
    return Reading(
        "\n".join([*needs, define.replace("@", wrapped(value.old, 0))]),
        value.line.replace("@", whole),
        (change, assignment(value.old, level or 0)),
    )
