"""Prints graphs and plans as short text, for golden tests."""

from torch import fx

from fxvae.ir.instructions import Fetch
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import op_name


class _Name(str):
    __repr__ = str.__str__


class _Names(dict):
    """Numbers values in the order of their first mention."""

    def __missing__(self, value):
        self[value] = _Name(f"%{len(self)}")
        return self[value]


def _call(op, args, kwargs):
    shown = {name: value for name, value in kwargs.items() if name != "device"}
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in shown.items())]
    return f"{op.rpartition('.')[2]}({', '.join(arguments)})".replace("torch.", "")


def _shape(type_):
    return list(type_.shape) if hasattr(type_, "shape") else "tuple"


def graph_text(graph, bodies=True):
    """One line for each node, with a heading wherever the body changes."""
    names, lines, body = _Names(), [], None
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), names.__getitem__)
        info = info_of(node)
        if bodies and info.body != body:
            body = info.body
            lines.append("# outside any body" if body is None else f"# body {body}")
        if node.op == "output":
            lines.append(f"return {', '.join(args[0])}")
        else:
            made = _call(op_name(node), args, kwargs) if "call" in node.op else node.op
            lines.append(f"{names[node]}: {_shape(info.type)} = {made}")
    return "\n".join(lines)


def module_text(module):
    """The graph, and then each body that has been outlined from it."""
    bodies = [f"{name}:\n{graph_text(body.graph, False)}" for name, body in module.named_children()]
    return "\n\n".join([graph_text(module.graph, not bodies), *bodies])


def plan_text(plan, rank=0):
    """One line for each instruction, with its tensors and the shapes that they have on ``rank``."""
    names = _Names()

    def defined(buffers):
        return ", ".join(f"{names[each]}: {list(each.shapes[rank])}" for each in buffers)

    lines = [f"{defined([buffer])} = input" for buffer in plan.given.values()]
    for each in plan.instructions:
        if isinstance(each, Fetch):
            op = each.collective.kind if each.collective else "fetch"
        else:
            op = getattr(each.function, "overloadpacket", each.function).__name__
        made = _call(op, [names[buffer] for buffer in each.operands], {})
        lines.append(f"{defined(each.results)} = {made}")
    return "\n".join([*lines, f"return {', '.join(names[each] for each in plan.outputs)}"])
