"""The innermost loop of every product on a CPU: up to six rows times a few panels of weights.

A panel has 16 outputs, and a line of their weights for every four bytes of a row. For float32 rows
the weights are widened in registers, once for all rows. Where the CPU multiplies bfloat16 itself,
the rows may be bfloat16 too, and a line then has two inputs. Sums are always float32. A *group* is
as many panels as a tile takes, with their lines in turn, so that memory is read as one stream.

The loop is written in LLVM's own terms, since Numba would not keep the sums in registers.
"""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core.cgutils import alloca_once_value, for_range, get_or_insert_function
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

# What Numba compiles for. Its cache is keyed by them.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX512, MULTIPLIES_BFLOAT16 = ("+avx512bw" in _FEATURES), ("+avx512bf16" in _FEATURES)

PANEL = 16
# Their sums over one panel fill 12 of AVX2's 16 registers, and over four 24 of AVX-512's 32.
TILE_ROWS = 6
TILE_PANELS = (4, 2, 1) if HAS_AVX512 else (1,)
GROUP = max(TILE_PANELS) * PANEL

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_F32, _LANES = ir.FloatType(), PANEL if HAS_AVX512 else PANEL // 2
_INTO_SECOND_CACHE, _CACHE_LINE = (_I32(0), _I32(2), _I32(1)), 64
_KEEPS_A_NUMBER = ir.FunctionType(_I64, [_I64])
_FLOATS, _WORDS = ir.VectorType(_F32, _LANES), ir.VectorType(_I32, _LANES)


def _tile(is_packed: bool) -> Any:
    @intrinsic
    def add(_: Any, height: Any, columns: Any, fields: Any, like: Any, row_like: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = [builder.extract_value(arguments[2], at) for at in range(len(fields))]
            tile, done = _Tile(builder, values, like, row_like, is_packed), _I64(PANEL)
            for panels in sorted(TILE_PANELS):
                fits = builder.icmp_signed(">", arguments[1], _I64(PANEL * (panels - 1)))
                done = builder.select(fits, _I64(PANEL * panels), done)
            for panels in TILE_PANELS:
                with builder.if_then(builder.icmp_signed("==", done, _I64(PANEL * panels))):
                    for rows in range(1, TILE_ROWS + 1):
                        with builder.if_then(builder.icmp_signed("==", arguments[0], _I64(rows))):
                            tile.emit(rows, panels)
            return done

        return types.int64(height, columns, fields, like, row_like), emit

    return add


# Each takes the number of rows, how many columns are left, the fields below, and a value each of
# the weights' and the rows' raw types. It returns how many columns it has done, in whole panels.
#   xs, x_offset: a list of the rows' addresses, and the bytes to add to each
#   starts, ys, y_offset: the same for what the sums start from, and for where they go
#   panel, step, stride: the first line, and the bytes to the next line and to the next panel
#   count: how many lines a panel has
#   ahead, pace: what to fetch into the cache meanwhile, and how many bytes of it for each line
add_packed_tile, add_plain_tile = _tile(is_packed=True), _tile(is_packed=False)


class _Tile:
    def __init__(
        self, builder: Any, fields: list[Any], like: Any, row_like: Any, is_packed: bool
    ) -> None:
        self._builder, self._like, self._is_packed = builder, like, is_packed
        self._xs, self._x_offset, self._starts, self._ys, self._y_offset = fields[:5]
        self._weights, self._count, self._ahead = fields[5:8], fields[8], fields[9:]
        self._has_pairs = row_like == types.uint16
        self._line_bytes = PANEL * like.bitwidth // 8 * (1 + self._has_pairs)

    def emit(self, rows: int, panels: int) -> None:
        builder, sources = self._builder, self._listed(self._xs, self._x_offset, rows)
        starts = self._vectors(self._starts, rows, panels)
        sums = [alloca_once_value(builder, builder.load(start, align=4)) for start in starts]
        # With one sum for each row, every addition would wait for the one before it.
        if len(sums) == rows:
            odd = [alloca_once_value(builder, _FLOATS(None)) for _ in sums]
            with for_range(builder, builder.lshr(self._count, _I64(1))) as loop:
                line = builder.shl(loop.index, _I64(1))
                self._add_line(line, sources, sums, panels)
                self._add_line(builder.add(line, _I64(1)), sources, odd, panels)
            with builder.if_then(builder.trunc(self._count, ir.IntType(1))):
                self._add_line(builder.sub(self._count, _I64(1)), sources, sums, panels)
            for total, more in zip(sums, odd, strict=True):
                builder.store(builder.fadd(builder.load(total), builder.load(more)), total)
        else:
            with for_range(builder, self._count) as loop:
                self._add_line(loop.index, sources, sums, panels)
        for total, target in zip(sums, self._vectors(self._ys, rows, panels), strict=True):
            builder.store(builder.load(total), target, align=4)

    def _vectors(self, addresses: Any, rows: int, panels: int) -> list[Any]:
        return [
            self._at(self._builder.add(row, _I64(4 * column)), _FLOATS)
            for row in self._listed(addresses, self._y_offset, rows)
            for column in range(0, panels * PANEL, _LANES)
        ]

    def _add_line(self, line: Any, sources: list[Any], sums: list[Any], panels: int) -> None:
        builder, vectors, totals = self._builder, [], iter(sums)
        for offset in range(0, panels * self._line_bytes, _CACHE_LINE):
            ahead = self._at(self._place([*self._ahead, _I64(1)], line, offset), _I8)
            self._call("llvm.prefetch.p0", ir.VoidType(), ahead, *_INTO_SECOND_CACHE)
        for panel in range(panels):
            vectors += self._load(self._place(self._weights, line, panel))
        kind = _WORDS if self._has_pairs else _FLOATS
        # LLVM would keep a running address for each row, and run out of registers for them.
        within = builder.asm(_KEEPS_A_NUMBER, "", "=r,0", [builder.mul(line, _I64(4))], False)
        for source in sources:
            place = self._at(builder.add(source, within), kind.element)
            first_lane = builder.insert_element(kind(None), builder.load(place, align=2), _I32(0))
            spread = builder.shuffle_vector(first_lane, first_lane, _WORDS(None))
            for weights, total in zip(vectors, totals, strict=False):
                builder.store(self._added(builder.load(total), spread, weights), total)

    def _added(self, total: Any, x: Any, weights: Any) -> Any:
        if self._has_pairs:
            return self._call("llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, x, weights)
        return self._call(f"llvm.fmuladd.v{_LANES}f32", _FLOATS, x, weights, total)

    def _load(self, line: Any) -> list[Any]:
        builder, like = self._builder, self._like
        if self._has_pairs:
            return [builder.load(self._at(line, _WORDS), align=2)]
        if like == types.uint16 and self._is_packed and not HAS_AVX512:
            words = builder.load(self._at(line, _WORDS), align=2)
            low, high = builder.shl(words, _WORDS(16)), builder.and_(words, _WORDS(-(2**16)))
            return [builder.bitcast(half, _FLOATS) for half in (low, high)]
        element = {types.uint16: _I16, types.int16: ir.HalfType()}.get(like, _F32)
        offsets = (_I64(column * like.bitwidth // 8) for column in range(0, PANEL, _LANES))
        places = (self._at(builder.add(line, at), ir.VectorType(element, _LANES)) for at in offsets)
        stored = [builder.load(place, align=2) for place in places]
        if like == types.uint16:
            wide = (builder.shl(builder.zext(each, _WORDS), _WORDS(16)) for each in stored)
            return [builder.bitcast(each, _FLOATS) for each in wide]
        return [builder.fpext(each, _FLOATS) for each in stored] if like == types.int16 else stored

    def _listed(self, addresses: Any, offset: Any, rows: int) -> list[Any]:
        builder = self._builder
        places = (self._at(builder.add(addresses, _I64(8 * row)), _I64) for row in range(rows))
        return [builder.add(builder.load(place), offset) for place in places]

    def _place(self, fields: list[Any], line: Any, panel: int) -> Any:
        builder, (start, step, stride) = self._builder, fields
        within = builder.add(start, builder.mul(line, step))
        return builder.add(within, builder.mul(stride, _I64(panel)))

    def _at(self, address: Any, kind: Any) -> Any:
        return self._builder.inttoptr(address, kind.as_pointer())

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = get_or_insert_function(self._builder.module, kind, name)
        return self._builder.call(function, arguments)
