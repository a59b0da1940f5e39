"""Writes a kernel in Triton.

Only the widths of whole rows, and the strides of what all rows share, are part of the text. Every other size
and stride is an argument, so one compiled kernel serves all lengths.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from snugfit.internal.layouts import span_bytes
from snugfit.plugin import TensorMetadata
from snugfit_autochunk._generate.indices import Coordinate, Lookup, Range, size_of
from snugfit_autochunk._generate.listing import Listing, Term
from snugfit_autochunk._generate.lowering import Lowered, Sink
from snugfit_autochunk._generate.partials import KINDS
from snugfit_autochunk._generate.registers import most_registers
from snugfit_autochunk._generate.tiling import Line, Tiling, heavy
from snugfit_autochunk._generate.values import (
    Across,
    Formula,
    Load,
    Number,
    Position,
    TileProduct,
    Value,
    operands,
)

_INT32_LIMIT = 2**31 - 2**16  # The last tile reaches past a tensor's end.
_SLIGHT_BYTES = 1 << 20  # Moving so many takes less time than a launch.


@dataclass(frozen=True)
class Source:
    text: str
    """Of a function that takes the tensors, and then the numbers."""
    numbers: tuple[float, ...]
    general: tuple[str, ...]
    fixed: tuple[int, ...]
    """The sizes and strides in the text."""
    partials: list[tuple[int, ...]]
    """The shape of each reduction's partial results."""
    lines: dict[Value, frozenset[Line]]
    """Along which each value changes."""
    registers: float


def written(name: str, kernel: Lowered, tiling: Tiling, late: Collection[int]) -> Source:
    """The stores into the tensors `late` come after all loads."""
    return _Writer(kernel, tiling).run(name, late)


def _joined(text: str, terms: Sequence[Term]) -> Term:
    lines = frozenset().union(*(each.lines for each in terms))
    return Term(text, lines, max((each.stage for each in terms), default=0))


def _is_short_vector(tensor: TensorMetadata) -> bool:
    return sum(size > 1 for size in tensor.shape) == 1 and tensor.nbytes < _SLIGHT_BYTES


class _Writer:
    def __init__(self, kernel: Lowered, tiling: Tiling) -> None:
        self._kernel, self._tiling, self._listing = kernel, tiling, Listing(tiling)
        self._fixed = [*kernel.space.fixed, *(width for width, _ in kernel.space.columns)]
        self._terms: dict[tuple[Value, int | None], Term] = {}
        self._lines: dict[Value, frozenset[Line]] = {}
        self._partials: list[tuple[int, ...]] = []
        self._stages: dict[Value, int] = {}
        for value in kernel.values:
            has_loop = isinstance(value, TileProduct) and tiling.lines[value.depth].role == "loop"
            self._stages[value] = max(map(self._stages.__getitem__, operands(value)), default=0) + has_loop
        tensors = (each for each in kernel.tensors if isinstance(each, TensorMetadata))
        spans = [span_bytes(each) // each.dtype.itemsize for each in tensors]
        sizes = [line.size for line in (tiling.rows, tiling.grid) if line]
        self._wide = ".to(tl.int64)" * (max(*spans, *sizes, 3 * tiling.most_partials) >= _INT32_LIMIT)
        # Only along these does Triton gain from knowing that a size is a multiple of 16. A number for each
        # row, such as a norm's mean, is not worth a second kernel for such lengths.
        self._dense = {
            tiling.lines.get(leaf)
            for each in heavy(tiling.accesses)
            for leaf, step in each.steps.items()
            if step == 1 and not _is_short_vector(kernel.tensors[each.tensor])
        }

    def run(self, name: str, late: Collection[int]) -> Source:
        listing, grid, last = self._listing, self._tiling.grid, max(self._stages.values())
        across = listing.number("across", None, grid.blocks, True) if grid else 1
        listing.before += [f"program = tl.program_id(0){self._wide}", f"part = program // {across}"]
        listing.before += [f"block = program % {across}"] * bool(grid)
        for sink in self._kernel.sinks:
            stage = last if sink.tensor in late else max(map(self._stages.__getitem__, sink.values))
            if sink.reduced:
                self._reduce(sink, stage)
            else:
                self._store(sink, stage, sink.tensor in late)
        body = list(listing.body(last))
        tensors = [at for at, each in enumerate(self._kernel.tensors) if isinstance(each, TensorMetadata)]
        tensors = [at for at in tensors if at not in self._kernel.shared]
        tensors += [sink.tensor for sink in self._kernel.sinks if sink.reduced]
        header = f"def {name}({', '.join([*(f'tensor_{at}' for at in tensors), *listing.numbers])}):"
        text = "\n    ".join([header, *body]) + "\n"
        numbers, general = tuple(listing.numbers.values()), tuple(listing.general)
        terms = [(value, term) for (value, _), term in self._terms.items()]
        registers = most_registers(text, terms, self._tiling) if self._kernel.space.has_products else 0
        return Source(text, numbers, general, tuple(self._fixed), self._partials, self._lines, registers)

    def _size(self, line: Line, leaves: tuple[Range, ...]) -> str:
        if line.role in ("whole", "loop"):
            self._fixed.append(size_of(leaves))
            return str(size_of(leaves))
        return self._listing.number("size", (line, leaves), size_of(leaves), line not in self._dense)

    def _line(self, line: Line, stage: int) -> Term:
        start = {"rows": "tile * {0} + ", "grid": "block * {0} + ", "loop": "start + ", "whole": ""}[
            line.role
        ]
        side = "[:, None]" if line.role == "rows" or line.beside else "[None, :]"
        text = f"{start.format(line.block)}tl.arange(0, {line.block}){self._wide}{side}"
        kind = "row" if line.role == "rows" else "column"
        # Two loops have equal texts, and a comment keeps them apart.
        return self._listing.variable(
            kind, Term(f"{text}  # of {self._size(line, line.leaves)}", frozenset([line])), stage
        )

    def _inside(self, line: Line, stage: int) -> Term | None:
        if line.role in ("whole", "loop") and not line.size % line.block:
            return None
        own = self._line(line, stage)
        return self._listing.variable(
            "inside", _joined(f"{own.text} < {self._size(line, line.leaves)}", [own]), stage
        )

    def _mask(self, lines: Collection[Line], stage: int, *others: Term) -> Term:
        terms = [*filter(None, (self._inside(line, stage) for line in self._sorted(lines))), *others]
        return _joined(" & ".join(each.text for each in terms) or "None", terms)

    @staticmethod
    def _sorted(lines: Collection[Line]) -> list[Line]:
        return sorted(lines, key=lambda line: line.role != "rows" and not line.beside)

    def _digit(self, line: Line, run: tuple[Range, ...], stage: int) -> Term:
        """The number within a run of a line's leaves."""
        own, inner = self._line(line, stage), line.leaves[line.leaves.index(run[-1]) + 1 :]
        if inner:
            own = self._listing.variable(
                "index", _joined(f"{own.text} // {self._size(line, inner)}", [own]), stage
            )
        if run[0] is not line.leaves[0]:
            own = self._listing.variable(
                "index", _joined(f"{own.text} % {self._size(line, run)}", [own]), stage
            )
        return own

    def _offset(self, owner: object, coordinate: Coordinate, stage: int) -> Term:
        steps = coordinate.steps()
        lookups = [leaf for leaf in steps if isinstance(leaf, Lookup)]
        lines = self._sorted({self._tiling.lines[leaf] for leaf in steps if not isinstance(leaf, Lookup)})
        is_fixed = bool(lines) and not lookups and all(line.role in ("whole", "loop") for line in lines)

        def number(key: object, value: int) -> str:
            self._fixed += [value] * is_fixed
            return str(value) if is_fixed else self._listing.number("step", (owner, key, value), value)

        pairs = [(self._term(leaf.value, stage), number(leaf, steps[leaf])) for leaf in lookups]
        for line in lines:
            pairs += [
                (self._digit(line, run, stage), number(run, step)) for run, step in line.runs(steps) if step
            ]
        texts = [number(None, coordinate.offset), *(f"{term.text} * {step}" for term, step in pairs)]
        return _joined(" + ".join(texts), [term for term, _ in pairs])

    def _term(self, value: Value, stage: int) -> Term:
        """`stage` is that of the loop which reads it."""
        found = self._terms.get((value, None)) or self._terms.get((value, stage))
        if found is None:
            found = self._new_term(value, stage)
            self._terms[value, stage if found.loop else None], self._lines[value] = found, found.lines
        return found

    def _new_term(self, value: Value, stage: int) -> Term:
        variable = self._listing.variable
        if isinstance(value, Number):
            return Term(self._listing.number("number", value, value.number))
        if isinstance(value, TileProduct):
            return self._product(value, stage)
        if isinstance(value, Position):
            return variable("position", self._offset(value, value.coordinate, stage), stage)
        args = [self._term(each, stage) for each in value.args]
        if isinstance(value, Load):
            offset = self._offset(value.tensor, value.coordinate, stage)
            mask = self._mask(offset.lines, stage, *args)
            other = "" if mask.text == "None" else f", {mask.text}, 0"
            # A mask must not be larger than its pointers.
            spread = "".join(
                f" + {self._line(x, stage).text} * 0" for x in self._sorted(mask.lines - offset.lines)
            )
            text = f"tl.load(tensor_{value.tensor} + {offset.text}{spread}{other})"
            return variable("loaded", _joined(text, [offset, mask]), stage)
        if isinstance(value, Across):
            rows, columns = self._tiling.rows, self._tiling.lines[value.columns]
            tile, mask = self._filled(args[0], rows, columns), self._mask([columns], stage)
            text = f"{value.kind}_along({tile.text}, {mask.text}, 1)"
            return variable(value.kind, Term(text, frozenset([rows]), tile.stage), stage)
        assert isinstance(value, Formula)
        return variable("value", _joined(value.text.format(*(each.text for each in args)), args), stage)

    @staticmethod
    def _filled(term: Term, down: Line, across: Line | None) -> Term:
        lines = frozenset(filter(None, (down, across)))
        text = f"tl.broadcast_to({term.text}, [{down.block}, {across.block if across else 1}])"
        return term if term.lines == lines else Term(text, lines, term.stage)

    def _product(self, value: TileProduct, stage: int) -> Term:
        lines, listing = self._tiling.lines, self._listing
        rows, depth, columns = self._tiling.rows, lines[value.depth], lines[value.columns]
        upright = lines[self._kernel.space.upright[value.depth]]
        inner = self._stages[value] - 1 if depth.role == "loop" else stage
        sides = []
        for operand, line, tile in zip(
            value.args, (depth, upright), ((rows, depth), (upright, columns)), strict=True
        ):
            term = self._filled(self._term(operand, inner), *tile)
            if inside := self._inside(line, inner):
                text = f"tl.where({inside.text}, {term.text}, tl.zeros_like({term.text}))"
                term = listing.variable("value", term._replace(text=text), inner)
            sides.append(term)
        both, result = ", ".join(each.text for each in sides), frozenset([rows, columns])
        if depth.role != "loop":
            return listing.variable("product", Term(f"tl.dot({both})", result, self._stages[value]), stage)
        total = Term(listing.fresh("product"), result, inner)
        listing.block(total, inner).append(
            f"{total.text} = tl.zeros([{rows.block}, {columns.block}], tl.float32)"
        )
        listing.block(sides[0], inner).append(f"{total.text} = tl.dot({both}, {total.text})")
        return total._replace(stage=inner + 1)

    def _sides(self, sink: Sink) -> tuple[Line, Line | None]:
        columns = self._tiling.lines[sink.ranges[1]] if sink.ranges[1:] else self._tiling.grid
        return self._tiling.rows, columns

    def _store(self, sink: Sink, stage: int, is_late: bool) -> None:
        value, offset = self._term(sink.values[0], stage), self._offset(sink.tensor, sink.coordinate, stage)
        lines = list(filter(None, self._sides(sink)))
        spread = "".join(
            f" + {self._line(line, stage).text} * 0" for line in lines if line not in offset.lines
        )
        arguments = (
            f"tensor_{sink.tensor} + {offset.text}{spread}, {value.text}, {self._mask(lines, stage).text}"
        )
        statement = f'tl.atomic_add({arguments}, "relaxed")' if sink.adds else f"tl.store({arguments})"
        where = Term("", frozenset(lines), stage)
        if is_late:
            self._listing.at_the_end(where.loop, statement)
        else:
            self._listing.block(where, stage).append(statement)

    def _reduce(self, sink: Sink, stage: int) -> None:
        assert sink.reduced is not None
        listing, name, (rows, columns) = self._listing, sink.reduced.kind, self._sides(sink)
        kind, lines = KINDS[name], list(filter(None, (rows, columns)))
        values = [self._filled(self._term(each, stage), rows, columns).text for each in sink.values]
        inside, (offset, plane) = self._mask([rows], stage), self._partial_offset(sink, columns, stage)
        spread = f"{self._line(columns, stage).text} * 0" if columns else "tl.zeros([1, 1], tl.int32)"
        mask, block = self._mask(lines[1:], stage), listing.block(Term("", frozenset(lines), stage), stage)
        before, after = (block, block) if self._tiling.trips is None else (listing.before, listing.after)
        states = ", ".join(listing.fresh("state") for _ in kind.starts)
        shape = {"rows": rows.block, "columns": columns.block if columns else 1, "counts": 1}
        before += [
            f"{x} = {start.format(**shape)}" for x, start in zip(states.split(", "), kind.starts, strict=True)
        ]
        block.append(f"{states} = {name}_step({states}, {', '.join(values)}, {inside.text})")
        results = [listing.fresh("partial") for _ in range(kind.planes)]
        after.append(f"{', '.join(results)} = {name}_fold({states})")
        for at, result in enumerate(results):
            pointers = f"tensor_{sink.tensor} + {at} * {plane} + {offset} + {spread}"
            after.append(f"tl.store({pointers}, {result}, {mask.text})")

    def _partial_offset(self, sink: Sink, columns: Line | None, stage: int) -> tuple[str, str]:
        """Within a plane, and from one to the next. Columns that are reduced count as further parts."""
        assert sink.reduced is not None
        steps = sink.coordinate.steps()
        count = span = size_of(steps)
        for leaf in columns.leaves if columns else ():
            if leaf not in steps:
                steps[leaf], span = span, span * leaf.size
        parts = self._tiling.parts * span // count
        self._partials.append((KINDS[sink.reduced.kind].planes, parts, *sink.reduced.shape))
        offset = self._offset(sink.tensor, Coordinate(tuple(steps.items())), stage)
        numbers = [
            self._listing.number(x, sink.tensor, n, True)
            for x, n in (("span", span), ("plane", parts * count))
        ]
        return f"part * {numbers[0]} + {offset.text}", numbers[1]
