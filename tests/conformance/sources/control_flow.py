"""Nested run-time loops and branches, with exits, writes, aliases, lists and gradients.

No statement amplifies an error in a variable: a recurrence that did would be chaotic, and no two roundings would agree.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from .builder import Builder

MAX_DEPTH = 3
VECTORS = ("a", "b", "c")
NORMAL = "torch.randn(shape)"


@dataclass(frozen=True)
class Context:
    builder: Builder
    has_gradient: bool  # PyTorch can't differentiate most writes in place
    indices: tuple[str, ...] = ()  # each is below T
    depth: int = 0
    is_in_loop: bool = False
    is_bounded: bool = True


def choose_row(context: Context) -> str:
    index = context.builder.choose(*context.indices)
    return context.builder.choose(f"x[{index}]", f"m[{index}].clone()", f"x[T - 1 - {index}]", f"x[{index} - 1]")


def choose_vector(context: Context) -> str:
    builder = context.builder
    a, b = builder.choose(*VECTORS), builder.choose(*VECTORS)
    choices = [
        f"({a} @ w).tanh()",
        f"{a}.sin() * {b}.cos()",
        f"({a} + {b}.cos()) / 2",
        f"{a}.flip(0) * 0.9",
        f"w[1] * {a}.tanh()",
    ]
    choices += [
        f"{a} / (1 + abs(n))",
        f"(({a} + total) / 2).sin()",
        f"({a} if {choose_comparison(context)} else {b}) * 0.5",
    ]
    if context.indices:
        index = builder.choose(*context.indices)
        choices += [f"(({a} + {choose_row(context)}) / 2).tanh()", f"({choose_row(context)} @ w).cos()"] * 2
        choices += [f"(x[:{index}].tanh() * {a}).sum(0) / T", f"x[{index}:].softmax(0)[0] * {a}"]
    return builder.choose(*choices)


def choose_comparison(context: Context) -> str:
    builder = context.builder
    choices = [f"{builder.choose(*VECTORS)}[{builder.choose(0, 1, -1)}] > {builder.choose(-0.31, 0.13, 0.47)}"] * 2
    choices += [f"n % {builder.choose(2, 3)} == 0", f"T > {builder.choose(0, 2, 5)}", "total < 0.77"]
    for index in context.indices:
        choices += [f"{index} % 2 == 1", f"{index} > 1", f"{index} == T - 1", f"x[{index}, 0] > 0"]
    return builder.choose(*choices)


def choose_condition(context: Context) -> str:
    first, second = choose_comparison(context), choose_comparison(context)
    return context.builder.choose(first, first, f"not {first}", f"{first} and {second}", f"{first} or {second}")


def choose_simple_statement(context: Context) -> str:
    builder = context.builder
    a, b = builder.random.sample(VECTORS, 2)
    choices = [f"{a} = {choose_vector(context)}"] * 4
    choices += [
        f"{a}, {b} = {b}, {a}",
        f"total = total / 2 + {a}.sin().sum() / 6",
        f"n = (n * 3 + {builder.choose(1, 2)}) % 11",
    ]
    choices += [f"buffer[{builder.choose(0, 1)}] = {choose_vector(context)}", f"{a} = buffer[1].clone()"]
    if context.is_bounded:
        choices += [f"items.append({choose_vector(context)})"]
    if context.indices:
        index = builder.choose(*context.indices)
        choices += [f"m[{index}] {builder.choose('=', '+=')} {choose_vector(context)}"] * 2
        choices += [f"m[:{index}] += {a}", f"n += {index}"]
    if not context.has_gradient and builder.flip_coin(0.15):
        return builder.choose(
            f"{a} += {choose_vector(context)}", f"{a} = {b}", f"{a} = buffer[0]", f"items.append({a})"
        )
    return builder.choose(*choices)


def indent(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def build_loop(context: Context) -> list[str]:
    builder, name = context.builder, f"i{context.depth}"
    inner = replace(context, depth=context.depth + 1, is_in_loop=True)
    if not context.has_gradient and builder.flip_coin(0.15):
        header = [f"{name} = 0", f"while {name} < 5 and ({choose_condition(context)}):", f"    {name} += 1"]
        return header + indent(build_block(replace(inner, is_bounded=False)))
    ranges = ["range(T)", "range(T)", "reversed(range(T))", "range(1, T, 2)"]
    ranges += [text for index in context.indices for text in (f"range({index})", f"range({index} + 1, T)")]
    lines = [f"for {name} in {builder.choose(*ranges)}:"]
    lines += indent(build_block(replace(inner, indices=(*context.indices, name))))
    if builder.flip_coin(0.1):
        lines = [f"for {name} in range(3):", *indent(build_block(inner))]
    return lines + (["else:", f"    {choose_simple_statement(context)}"] if builder.flip_coin(0.1) else [])


def build_branch(context: Context) -> list[str]:
    builder, inner = context.builder, replace(context, depth=context.depth + 1)
    lines = [f"if {choose_condition(context)}:", *indent(build_block(inner))]
    if builder.flip_coin(0.35):
        lines.append(
            f"    {builder.choose('return a, b, c, total, n', *['break', 'continue'] * 2 * context.is_in_loop)}"
        )
    return lines + (["else:", *indent(build_block(inner))] if builder.flip_coin(0.4) else [])


def build_block(context: Context) -> list[str]:
    lines: list[str] = []
    for _ in range(context.builder.choose(1, 2, 2, 3)):
        if context.depth < MAX_DEPTH and context.builder.flip_coin(0.45 - 0.08 * context.depth):
            lines += context.builder.choose(build_loop, build_branch)(context)
        else:
            lines.append(choose_simple_statement(context))
    return lines


def build_program(builder: Builder) -> None:
    order = builder.choose(0, 0, 1, 1, 2)
    builder.add_tensor("x", "f64", ["T", 3], NORMAL, tracked=order > 0)
    builder.add_tensor("w", "f64", [3, 3], "(torch.rand(shape) - 0.5) * 2 / 3", tracked=order > 0)
    builder.add_tensor("start", "f64", [2, 3], NORMAL)
    context = Context(builder, order > 0)
    builder.lines += [
        f"m, buffer, items = x.sin() * 1, start{'.clone()' * (order > 0)}, [w[2] * 2]",
        "def run(a, b, c, total, n):",
    ]
    builder.lines += indent([*build_block(context), *build_loop(context), "return a, b, c, total, n"])
    builder.lines += ["a, b, c, total, n = run(w[0] * 1, w[1].sin(), torch.ones(3, dtype=torch.float64), w.mean(), 1)"]
    builder.results = ["a", "b", "c", "total", "n", "m", "buffer", "torch.stack(items)"]
    if order:
        builder.lines.append(
            "loss = (a * b + c).sum() + total + m.square().sum() + buffer.sum() + torch.stack(items).sin().sum()"
        )
    for remaining in reversed(range(order)):
        builder.lines.append(f"gx, gw = torch.autograd.grad(loss, [x, w], create_graph={remaining > 0})")
        builder.lines += ["loss = gx.sin().sum() + gw.sin().sum()"] * remaining
    builder.results += ["gx + 1", "gw + 1"] * (order > 0)  # a gradient that cancels is all rounding error
