"""LLVM IR for a program's statements, and for finding the cells that a thread computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sparkgpu.kernel.ir import Block, If, Jump, Kind, Label, Loop, Node, Statement
from sparkgpu.kernel.targets.launch import Launch, checked_axes, digit_axes, row_axis
from sparkgpu.kernel.targets.llvm import loops
from sparkgpu.kernel.targets.llvm.memory import Memory
from sparkgpu.kernel.targets.llvm.numbers import F32, F64, I1, I64, Numbers, Value, type_of
from sparkgpu.kernel.targets.llvm.values import Lane, Values


class Body:
    """Writes the code that one thread runs for its cells."""

    def __init__(
        self, numbers: Numbers, launch: Launch, slots: Sequence[Value], worker: Value
    ) -> None:
        self.numbers, self.ir, self.program = numbers, numbers.ir, launch.program
        self.v = Values(numbers, launch, slots)
        self._memory, self._worker = Memory(self.v), worker
        self._labels: dict[Label, Any] = {}
        self._variables: dict[Any, Value] = {}
        self._done: Any = None
        kinds = {Kind.INT: I64, Kind.F32: F32, Kind.F64: F64}
        self._scratch = [numbers.local(kinds[kind], size) for kind, size in self.program.scratch]
        # Each tally keeps a running total, and goes to memory only when its place changes.
        tallies = [node for node in self.program.nodes if node.op == "accumulate"]
        self._tallies = {node: [numbers.local(I64) for _ in range(3)] for node in tallies}
        for variable in (v for variables in self._tallies.values() for v in variables):
            self.ir.store(I64(0), variable)

    @contextmanager
    def counting(
        self, start: Value, stop: Value, step: Value, tag: Callable[[Any], None] | None = None
    ) -> Iterator[Value]:
        """Enclose the body of a loop, whose values are not used after it."""
        with loops.counting(self.ir, start, stop, step, tag) as index, self.v.scope():
            yield index

    def group_position(self, group: Value) -> list[Value]:
        """Return where a group of threads lies along each axis, given its number."""
        ir, axes = self.ir, digit_axes(self.program.ndim)
        position: dict[int, tuple[Value, Value]] = {}
        for k, axis in enumerate(axes):
            radix = ir.trunc(self.v.slots["radix", k], group.type)
            digit, group = (
                (ir.urem(group, radix), ir.udiv(group, radix))
                if k < len(axes) - 1
                else (group, group)
            )
            if axis in position:
                digit = ir.add(position[axis][0], ir.mul(digit, position[axis][1]))
            position[axis] = digit, radix
        return [ir.zext(position[axis][0], I64) for axis in range(self.program.ndim)]

    def exists(self, position: Sequence[Value]) -> Value:
        """Return whether a thread's position, along the leading axes given, is inside the box."""
        inside = I1(1)
        for axis, index in enumerate(position):
            inside = self.ir.and_(
                inside, self.ir.icmp_signed("<", index, self.v.slots["count", axis])
            )
        return inside

    def cells(self, position: Sequence[Value]) -> None:
        """Compute the cells of the thread at a position."""
        v, ir, variant, last = self.v, self.ir, self.v.variant, self.program.ndim - 1
        first = list(position)
        for axis, lanes in ((row_axis(self.program), variant.rows), (last, variant.columns)):
            if lanes > 1:
                first[axis] = ir.mul(first[axis], I64(lanes))
                if not (variant.wide and axis == last):
                    latest = ir.sub(v.slots["size", axis], I64(lanes))
                    first[axis] = self.numbers.extreme("<", first[axis], latest)
        v.cell = [ir.add(v.slots["origin", a], at, flags=["nsw"]) for a, at in enumerate(first)]
        self._done = ir.append_basic_block()
        ir.store(I1(0), self._memory.strayed)
        with v.scope():
            self._statements(self.program.body, v.lanes)
            if variant.wide:
                self._memory.flush(ir.sub(v.slots["size", last], first[last]))
        ir.branch(self._done)
        ir.position_at_end(self._done)

    def finish(self) -> None:
        """End the thread."""
        for node in self._tallies:
            self._flush(node)
        self.ir.ret_void()

    def _flush(self, node: Node) -> None:
        ir, slots = self.ir, self.v.slots
        plane, entry, total = map(ir.load, self._tallies[node])
        with ir.if_then(ir.icmp_signed("!=", total, I64(0))):
            table = self.numbers.pointer(slots["tally",], I64)
            used = ir.gep(self.numbers.pointer(slots["used planes",], I64), [plane])
            with ir.if_then(ir.icmp_signed("==", ir.load(used), I64(0))):
                ir.store(I64(1), used)
            copy = ir.add(
                ir.mul(plane, slots["copies",]),
                ir.and_(self._worker, ir.sub(slots["copies",], I64(1))),
            )
            at = ir.gep(table, [ir.add(ir.mul(copy, slots["entries",]), entry)])
            ir.atomic_rmw(node.data, at, total, "monotonic")
        ir.store(I64(0), self._tallies[node][2])

    def _accumulate(self, node: Node, values: Sequence[Value]) -> None:
        ir, (*place, total) = self.ir, self._tallies[node]
        *wanted, amount = (self.numbers.resize(value, I64) for value in values)
        changed = [ir.icmp_signed("!=", ir.load(p), w) for p, w in zip(place, wanted, strict=True)]
        with ir.if_then(ir.or_(*changed)):
            self._flush(node)
            for variable, value in zip(place, wanted, strict=True):
                ir.store(value, variable)
        so_far = ir.load(total)
        if node.data == "add":
            ir.store(ir.add(so_far, amount), total)
        else:
            ir.store(ir.select(ir.icmp_unsigned(">", amount, so_far), amount, so_far), total)

    def _node(self, node: Node, lane: Lane) -> Value:
        ir = self.ir
        if node.op == "table":
            return self._memory.table(node, lane)
        if node.op == "store":
            return self._memory.store(node, lane)
        values = [self.v.of(arg, lane) for arg in node.args]
        if node.op == "accumulate":
            return self._accumulate(node, values)
        if node.op == "check":
            with ir.if_then(ir.not_(values[0]), likely=False):
                self._memory.record(0, I64(node.data + 1))
                ir.branch(self._done)
            return None
        if node.op in ("get", "put"):
            index = self.numbers.local_index(values[0], self.program.scratch[node.data][1])
            at = ir.gep(self._scratch[node.data], [I64(0), index])
            if node.op == "get":
                return self.numbers.convert(ir.load(at), type_of(node))
            return ir.store(self.numbers.convert(values[1], at.type.pointee), at)
        return self.numbers.operation(node, values)

    def _statements(self, body: Sequence[Statement], lanes: Sequence[Lane]) -> None:
        v, covered = self.v, set()
        for k, statement in enumerate(body):
            if not isinstance(statement, Node):
                alone = statement in v.divergence.divergent
                for together in [[lane] for lane in lanes] if alone else [lanes]:
                    self._construct(statement, together)
            elif statement.op == "div":
                own = v.distinct(statement, lanes)
                pairs = [[v.of(arg, lane) for arg in statement.args] for lane in own]
                for lane, quotient in zip(own, self.numbers.quotients(pairs), strict=True):
                    v.define(statement, lane, quotient)
            elif statement.op != "read":
                for lane in lanes if statement.op == "store" else v.distinct(statement, lanes):
                    v.define(statement, lane, self._node(statement, lane))
            elif statement not in covered:
                group = (
                    self._group(body[k:])
                    if checked_axes(self.program, v.variant, statement)
                    else [statement]
                )
                covered.update(group)
                for lane in v.distinct(statement, lanes):
                    self._memory.read(group, lane)

    def _group(self, body: Sequence[Any]) -> list[Node]:
        """Return the first statement, a read, with the like reads that are sure to follow it."""
        key, group = self._memory.group_key(body[0]), []
        for statement in body:
            if not isinstance(statement, Node) or statement.op == "check":
                break
            if statement.op == "read" and self._memory.group_key(statement) == key:
                group.append(statement)
        return group

    def _variable(self, variable: Node, lane: Lane) -> Value:
        key = self.v.key(variable, lane)
        if key not in self._variables:
            self._variables[key] = self.numbers.local(type_of(variable))
        return self._variables[key]

    def _arrive(self, label: Label, lanes: Sequence[Lane]) -> None:
        self.ir.position_at_end(self._labels[label])
        for variable in label.variables:
            for lane in self.v.distinct(variable, lanes):
                self.v.define(variable, lane, self.ir.load(self._variable(variable, lane)))

    def _nested(self, body: Sequence[Statement], lanes: Sequence[Lane]) -> None:
        with self.v.scope():
            self._statements(body, lanes)
        self.ir.unreachable()

    def _construct(self, statement: Statement, lanes: Sequence[Lane]) -> None:
        ir, v = self.ir, self.v
        if isinstance(statement, Jump):
            for variable, value in zip(statement.label.variables, statement.values, strict=True):
                for lane in v.distinct(variable, lanes):
                    converted = self.numbers.convert(v.of(value, lane), type_of(variable))
                    ir.store(converted, self._variable(variable, lane))
            ir.branch(self._labels[statement.label])
        elif isinstance(statement, If):
            arms = ir.append_basic_block(), ir.append_basic_block()
            ir.cbranch(v.of(statement.condition, lanes[0]), *arms)
            for arm, body in zip(arms, (statement.then, statement.otherwise), strict=True):
                ir.position_at_end(arm)
                self._nested(body, lanes)
        elif isinstance(statement, Block):
            self._labels[statement.label] = ir.append_basic_block()
            self._nested(statement.body, lanes)
            self._arrive(statement.label, lanes)
            return
        elif isinstance(statement, Loop):
            self._labels[statement.label] = ir.append_basic_block()
            self._construct(statement.entry, lanes)
            ir.unreachable()
            self._arrive(statement.label, lanes)
            if statement.count is None:  # the zeros that a stray read gives might never end it
                with ir.if_then(ir.load(self._memory.strayed), likely=False):
                    ir.branch(self._done)
            self._nested(statement.body, lanes)
        ir.position_at_end(ir.append_basic_block())
