"""What programs are made of. Each function draws one line of Python for the operand ``x``.

A line need not be valid: the generator keeps only those that eager runs.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Family(NamedTuple):
    draw: Callable
    frequency: float
    rounds: bool
    is_expression: bool
    #: Whether it is drawn only for a program that trains.
    needs_gradients: bool


FAMILIES = {}


def family(frequency, rounds=False, is_expression=True, needs_gradients=False):
    def register(draw):
        FAMILIES[draw.__name__] = Family(draw, frequency, rounds, is_expression, needs_gradients)
        return draw

    return register


@family(4, rounds=True)
def convolution(d, x):
    count, channels = x.ndim - 2, x.shape[1]
    groups = d.choice([1, 1, channels])
    kernel = [d.choice([1, 2, 3, 3, 5]) for _ in range(count)]
    stride = d.choice([1, 1, 1, 2, 3, [d.choice([1, 2]) for _ in kernel]])
    padding = [d.choice([size // 2, size // 2, 0, size - 1]) for size in kernel]
    out = groups * d.choice([1, 2, 3])
    rest = f"stride={stride}, padding={padding}, dilation={d.choice([1, 1, 2])}, groups={groups}"
    bias = d.choice([None, d.weight(out)])
    if d.random() < 0.2:
        w, more = d.weight(channels, out // groups, *kernel), d.choice([0, 1])
        return f"F.conv_transpose{count}d({x}, {w}, {bias}, {rest}, output_padding={more})"
    return f"F.conv{count}d({x}, {d.weight(out, channels // groups, *kernel)}, {bias}, {rest})"


@family(1, rounds=True)
def upsample_and_convolve(d, x):
    count = x.ndim - 2
    w = d.weight(2, x.shape[1], *[3] * count)
    return f"F.conv{count}d(F.interpolate({x}, scale_factor={d.choice([2, 3])}), {w}, padding=1)"


@family(1.5, rounds=True)
def pooling(d, x):
    kind, count, size = d.choice(["max", "avg"]), x.ndim - 2, d.choice([2, 3])
    if d.random() < 0.3:
        return f"F.adaptive_{kind}_pool{count}d({x}, {[d.randint(1, 9) for _ in range(count)]})"
    rest = f"{d.randint(1, 3)}, {d.choice([0, 1])}, ceil_mode={d.flip()}"
    if kind == "avg":
        rest += f", count_include_pad={d.flip()}"
    return f"F.{kind}_pool{count}d({x}, {size}, {rest})"


@family(2)
def padding(d, x):
    mode = d.choice(["constant", "constant", "reflect", "replicate", "circular"])
    count = d.randint(1, x.ndim) if mode == "constant" else x.ndim - 2
    amounts = [d.choice([0, 1, 1, 2, 4, -1]) for _ in range(2 * count)]
    if mode == "circular":  # Eager reads uninitialised memory if it wraps more than a crop leaves.
        for size, *ends in zip(x.shape[::-1], amounts[::2], amounts[1::2], strict=False):
            if min(ends) < 0 and max(ends) > size + min(ends):
                raise ValueError
    value = d.choice([None, 1.5]) if mode == "constant" else None
    return f"F.pad({x}, {amounts}, {mode!r}, {value})"


@family(0.5, rounds=True)
def seamless_convolution(d, x):
    count, size = x.ndim - 2, d.choice([3, 3, 5])
    w = d.weight(x.shape[1], x.shape[1], *[size] * count)
    return f"F.conv{count}d(F.pad({x}, {[size // 2] * 2 * count}, 'circular'), {w})"


@family(2, rounds=True)
def interpolation(d, x):
    smooth = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}[x.ndim]
    mode = d.choice(["nearest", "nearest", "nearest-exact", "area", *smooth])
    size = [d.randint(1, 2 * n + 1) for n in x.shape[2:]]
    how = d.choice([f"size={size}", f"scale_factor={d.choice([2, 2, 0.5, 1.5, 1.05, 2.05, 3])}"])
    if mode in smooth:
        corners, antialias = d.flip(), x.ndim == 4 and d.flip()
        # For a single column, eager's gradient of antialiasing is not that of its values.
        how += f", align_corners={corners}, antialias={antialias and not how.endswith(', 1]')}"
    return f"F.interpolate({x}, {how}, mode={mode!r})"


@family(1, rounds=True)
def patches(d, x):
    if x.ndim != 4:
        return None
    choices = [1, 2, 3, 4], [1, 1, 2], [0, 1, 2], [1, 1, 2, 3]
    how = ", ".join(str(d.choices(each, k=2)) for each in choices)
    cut = f"F.unfold({x}, {how})"
    return d.choice([cut, *[f"F.fold({cut}.sin(), {list(x.shape[2:])}, {how})"] * 2])


@family(0.7, rounds=True)
def window_attention(d, x):
    """As in a Swin transformer: the picture is rolled, and then cut into windows."""
    (n, c, h, w), size, shift = x.shape, d.choice([2, 3, 4]), d.choice([0, 1, 2])
    rows, columns = -(-h // size), -(-w // size)
    padded = f"F.pad({x}, {[0, -w % size, 0, -h % size]}).roll({-shift, -shift}, (2, 3))"
    cut = f"{padded}.reshape{n, c, rows, size, columns, size}.permute(0, 2, 4, 3, 5, 1)"
    tokens = f"{cut}.reshape(-1, {size * size}, {c})"
    mixed = f"(lambda t: (t @ t.mT).softmax(-1) @ t)({tokens})"
    joined = f"{mixed}.view{n, rows, columns, size, size, c}.permute(0, 5, 1, 3, 2, 4)"
    picture = f"{joined}.reshape{n, c, rows * size, columns * size}"
    return f"{picture}.roll({shift, shift}, (2, 3))[..., :{h}, :{w}]"


@family(0.7, rounds=True)
def warp(d, x):
    count = x.ndim - 2
    sizes = [*x.shape[:2], *(d.randint(2, 9) for _ in range(count))]
    affine = f"F.affine_grid({d.weight(x.shape[0], count, count + 1)}, {sizes}, False)"
    flow = f"torch.stack([{d.other(x)}[:, 0].sin(), *[{x}[:, -1].cos()] * {count - 1}], -1)"
    modes = (
        d.choice(["bilinear", "nearest", "bicubic"]),
        d.choice(["zeros", "border", "reflection"]),
    )
    return f"F.grid_sample({x}, {d.choice([affine, flow])}, *{modes}, align_corners={d.flip()})"


@family(1, rounds=True)
def spectrogram(d, x):
    size = d.choice([2, 4, 6])  # Dynamo fails on an istft of odd size.
    length, dim = d.choice([size, size - 1]), d.dim(x)
    how = f"{size}, {d.randint(1, length)}, {length}, {d.weight(length)}.sigmoid()"
    how += f", center={d.flip()}, normalized={d.flip()}, onesided={d.choice([True, True, False])}"
    lines = f"{x}.movedim({dim}, -1)"
    spectrum = f"torch.stft({lines}.flatten(0, -2), {how}, return_complex=True)"
    wave = f"torch.istft({spectrum} * (1 + 2j), {how}, length={d.choice([None, x.shape[dim]])})"
    return d.choice(
        [
            f"torch.view_as_real({spectrum}).movedim(-1, 1)",
            f"{wave}.unflatten(0, {lines}.shape[:-1]).movedim(-1, {dim})",
            f"torch.fft.irfft(torch.fft.rfft({x}, dim={dim}) * (1 + 2j), {x.shape[dim]}, {dim})",
        ]
    )


@family(0.7, rounds=True)
def loss(d, x):
    kinds = (
        "mse_loss",
        "l1_loss",
        "smooth_l1_loss",
        "huber_loss",
        "binary_cross_entropy_with_logits",
    )
    how = d.choice(["none", "mean", "sum"])
    return f"{x} + F.{d.choice(kinds)}({x}, {d.other(x)}.sigmoid(), reduction={how!r})"


@family(1.5, rounds=True)
def attention(d, x):
    tokens, count = f"{x}.flatten(2).mT[:, None]", x.shape[2:].numel()
    if count > 400:
        return None
    block = f"torch.arange({count}) // {d.choice([x.shape[-1], x.shape[-2:].numel(), 3])}"
    mask = d.choice(["", "", ", is_causal=True", f", ({block})[:, None] >= {block}"])
    mixed = f"F.scaled_dot_product_attention({tokens}, {tokens}.cos(), {tokens}{mask})"
    return f"{mixed}[:, 0].mT.reshape({x}.shape)"


@family(2, rounds=True)
def normalisation(d, x):
    channels, last = x.shape[1], list(x.shape[-d.randint(1, 2) :])
    affine = f"{d.weight(channels)}, {d.weight(channels)}"
    return d.choice(
        [
            f"F.group_norm({x}, {d.choice([1, 2, channels])}, {affine})",
            f"F.instance_norm({x})",
            f"F.batch_norm({x}, None, None, {affine}, training=True)",
            f"F.layer_norm({x}, {last}, {d.weight(*last)})",
            f"F.rms_norm({x}, {last})",
            f"F.normalize({x}, dim={d.dim(x)})",
        ]
    )


@family(2, rounds=True)
def reduction(d, x):
    dims = sorted({d.dim(x), d.dim(x)})
    keep = f"keepdim={d.random() < 0.7}"
    name = d.choice(["sum", "mean", "amax", "amin", "var", "std", "logsumexp"])
    return d.choice(
        [
            f"{x}.{name}({dims}, {keep})",
            f"{x} - {x}.{name}({dims}, keepdim=True)",
            f"{x} + {x}.{d.choice(['sum', 'mean', 'max', 'min', 'std'])}()",
            f"torch.linalg.vector_norm({x}, {d.choice([1, 2, 3, 'torch.inf'])}, {dims}, {keep})",
            f"{x}.{d.choice(['max', 'min', 'median'])}({dims[0]}, {keep}).values",
            f"{x}.{d.choice(['argmax', 'argmin'])}({dims[0]}, {keep}).to({x}.dtype)",
        ]
    )


@family(2)
def softmax(d, x):
    """It subtracts the largest value first, so it is as exact at any magnitude."""
    logits = d.choice([x, extremes(d, x)])
    return f"({logits}).{d.choice(['softmax', 'log_softmax'])}({d.dim(x)})"


@family(1)
def extremes(d, x):
    value = d.choice(["-1e9", "1e5", "-torch.inf", f"torch.finfo({x}.dtype).min", "0", "1e-30"])
    dim = d.choice([-1, -2])
    line = f"torch.arange({x.shape[dim]}){'[:, None]' if dim == -2 else ''}"
    return d.choice([f"{x}.masked_fill({line} % 3 == 1, {value})"] * 3 + [f"{x} + 1e5"])


@family(3, rounds=True)
def pointwise(d, x):
    y = d.other(x)
    return d.choice(
        [
            f"{d.choice(['F.silu', 'F.gelu', 'torch.sin', 'torch.tanh', 'F.relu'])}({x})",
            f"{x} {d.choice('+-*')} {y}",
            f"torch.where({x} > 0.1, {x}, {y})",
            f"{x}.clamp(-1, 1) * {d.weight(*x.shape[-2:])}",
            f"F.glu({x}, {d.dim(x)})",
        ]
    )


@family(1, rounds=True)
def matmul(d, x):
    w, across = d.weight(3, x.shape[1]), d.weight(x.shape[-1], d.randint(2, 7))
    return d.choice(
        [
            f"F.linear({x}.movedim(1, -1), {w}).movedim(-1, 1)",
            f"torch.einsum('bc...,oc->bo...', {x}, {w})",
            f"{x} @ {across}",
            f"{x} @ {x}.mT",
        ]
    )


@family(1, rounds=True)
def ordering(d, x):
    dim = d.dim(x)
    return d.choice([f"{x}.cumsum({dim})", f"{x}.sort({dim}).values", f"{x}.topk(2, {dim}).values"])


@family(1)
def lookup(d, x):
    dim = d.dim(x)
    index = f"torch.tensor({[d.randrange(x.shape[dim]) for _ in range(d.randint(1, 5))]})"
    table = d.weight(2, 3)
    return d.choice(
        [
            f"{x}.index_select({dim}, {index})",
            f"{x}[{':, ' * dim}{index}]",
            f"{x}.gather({dim}, torch.zeros_like({x}, dtype=torch.long))",
            f"F.embedding(torch.ones_like({x}, dtype=torch.long), {table})[..., 0] + {x}",
        ]
    )


@family(3)
def rearrangement(d, x):
    dim, repeats = d.dim(x), [d.choice([1, 1, 2]) for _ in x.shape]
    return d.choice(
        [
            f"torch.cat([{x}, {d.other(x)}], {dim})",
            f"torch.cat([{d.sliced(x, dim)}, {x}, {d.sliced(x, dim)}], {dim})",
            f"torch.stack([{x}, {d.other(x)}], {dim}).flatten({dim}, {dim + 1})",
            f"{x}.flip({dim})",
            f"{x}.roll({d.randint(-9, 9)}, {dim})",
            f"{x}.repeat({repeats})",
            f"{x}.repeat_interleave(2, {dim})",
            f"F.pixel_{d.choice(['shuffle', 'unshuffle'])}({x}, 2)",
            f"{x}.clone()",
            f"{x}.tril({d.randint(-2, 2)})",
            f"torch.zeros_like({x})",
        ]
    )


@family(6)
def view(d, x):
    dim, order = d.dim(x), d.sample(range(x.ndim), x.ndim)
    return d.choice(
        [
            d.sliced(x, dim),
            d.sliced(x, dim),
            f"{d.sliced(x, dim)}[..., {d.choice(['1:', ':-1', '::2'])}]",
            f"{x}.select({dim}, {d.randrange(x.shape[dim])})",
            f"{x}.permute({order})",
            f"{x}.transpose({dim}, {d.dim(x)})",
            f"{x}.unsqueeze({d.randint(0, x.ndim)})",
            f"{x}.{d.choice(['squeeze()', 'detach()', 'view_as(' + x + ')'])}",
            f"{x}.chunk(2, {dim})[{d.choice([0, -1])}]",
        ]
    )


@family(1.5)
def unusual_view(d, x):
    dim = d.dim(x)
    pairs = f"torch.view_as_complex({x}.unflatten(-1, (-1, 2)))"
    word = {torch.float64: "torch.int64", torch.float32: "torch.int32"}[x.dtype]
    return d.choice(
        [
            f"{x}.narrow({dim}, 0, 1).expand_as({x})",
            f"{x}.unfold({dim}, {d.randint(1, 3)}, {d.randint(1, 3)})",
            f"{x}.diagonal({d.randint(-1, 1)}, -2, -1)",
            f"{pairs}.{d.choice(['real', 'imag', 'conj().imag'])}",
            f"{d.sliced(f'{x}.view({word})', dim, x)}.view({x}.dtype)",
            f"{x}.as_strided({[max(n - 1, 1) for n in x.shape]}, {x}.stride())",
        ]
    )


@family(4)
def view_or_copy(d, x):
    """The strides decide."""
    dim = d.dim(x)
    last = {4: "torch.channels_last", 5: "torch.channels_last_3d"}.get(x.ndim)
    return d.choice(
        [
            f"{x}.flatten({max(dim - 1, 0)}, {dim})",
            f"{x}.flatten({dim}).reshape({x}.shape)",
            f"{x}.movedim(1, -1).reshape(-1, {x.shape[1]})",
            f"{x}.movedim(1, -1).flatten(0, -2).view({x}.movedim(1, -1).shape).movedim(-1, 1)",
            f"{x}.unflatten({dim}, {d.choice([(2, -1), (-1, 2), (-1, 3)])})",
            f"{x}.contiguous()",
            f"{x}.contiguous(memory_format={last})",
            f"{x}.to({x}.dtype)",
            f"F.dropout({x}, 0.5, training=False)",
        ]
    )


@family(6, is_expression=False)
def write(d, x):
    part = d.sliced(x, d.dim(x))
    # Eager's result is undefined if the source overlaps the target, so the source is a new tensor.
    source = f"({d.other(x)} * 0.5)"
    return d.choice(
        [
            f"{x}.{d.choice(['mul_(3)', 'add_(1)', 'neg_()', 'clamp_(-1, 1)', 'relu_()'])}",
            f"{x}.{d.choice(['add_', 'copy_'])}({source})",
            f"{part} = {part.replace(x, source)}",
            f"{part} = {d.choice([0, 2.5])}",
            f"{part} += 1",
            f"{x}[..., {d.randrange(x.shape[-1])}] = {source}[..., 0]",
            f"{x}[..., {d.randrange(x.shape[-2])}, :].mul_(2)",
            f"F.silu({x}, inplace=True)",
            f"torch.add({source}, 1, out={x})",
        ]
    )


@family(2.5)
def noise(d, x):
    return d.choice(
        [
            f"{x} + torch.randn({x}.shape, dtype={x}.dtype)",
            f"{x} + torch.{d.choice(['randn_like', 'rand_like'])}({x})",
            f"F.{d.choice(['dropout', 'dropout', 'alpha_dropout'])}({x}, 0.4, True)",
            f"F.dropout{x.ndim - 2}d({x}, 0.4)",
            f"{x} * {x}.new_empty({[*x.shape[:2], *[1] * (x.ndim - 2)]}).bernoulli_(0.7)",
            f"{x} * torch.bernoulli({x}.detach().sigmoid())",
            f"torch.normal({x}.detach(), 0.5)",
        ]
    )


@family(2, is_expression=False)
def noise_in_place(d, x):
    target = d.choice([x, d.sliced(x, d.dim(x)), f"{x}.mT"])
    fill = d.choice(["normal_()", "normal_()", "uniform_()", "bernoulli_(0.5)", "exponential_()"])
    return d.choice([f"{target}.{fill}"] * 3 + [f"F.dropout({target}, 0.4, inplace=True)"])


@family(4, needs_gradients=True)
def ties(d, x):
    """Extremes of whole numbers, of which many are equal, and which pass a gradient on."""
    whole, dims = f"({x} + ({x}.round() - {x}).detach())", sorted({d.dim(x), d.dim(x)})
    count = x.ndim - 2
    return d.choice(
        [
            f"{x} * {whole}.{d.choice(['amax', 'amin'])}({dims}, keepdim=True)",
            f"{x} * {whole}.{d.choice(['max', 'min'])}()",
            f"{whole}.{d.choice(['max', 'min'])}({dims[0]}, keepdim=True).values",
            f"torch.linalg.vector_norm({whole}, torch.inf, {dims}, keepdim=True)",
            f"F.max_pool{count}d({whole}, 3, {d.randint(1, 2)}, 1)",
            f"F.adaptive_max_pool{count}d({whole}, {[d.randint(1, 5) for _ in range(count)]})",
        ]
    )


@family(2, needs_gradients=True)
def redefined_gradient(d, x):
    return d.choice([f"Clipped.apply({x})", f"({x} * {d.weight(x.shape[-1])}).detach()"])


@family(2, is_expression=False, needs_gradients=True)
def unseen_write(d, x):
    """Autograd takes the tensor for unchanged."""
    part = d.choice([x, d.sliced(x, d.dim(x))])
    return d.choice(
        [f"with torch.no_grad(): {part}.mul_({d.weight(1)})", f"{part}.detach().add_(1).mul_(2)"]
    )


@family(2, is_expression=False)
def graph_break(d, x):
    return "torch._dynamo.graph_break()"
