"""Seeded random graphs, and inputs on which they run."""

import random
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from support.rounding import subgraphs

FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
END = 2**63 - 1

# A dimension is the tuple of its sizes in the runs that every graph is built to survive.
# C broadcasts with A, and D with 4, without being equal to them.
NAMED = {"A": (2, 1, 3, 7, 1), "B": (3, 1, 1, 4, 6), "C": (1, 1, 3, 1, 1), "D": (4, 1, 1, 4, 4)}
RUNS = [dict(zip(NAMED, sizes, strict=True)) for sizes in zip(*NAMED.values(), strict=True)]
EMPTY_RUNS = [{"A": 0, "B": 2, "C": 1, "D": 4}, {"A": 2, "B": 0, "C": 2, "D": 1}]


def fixed(size):
    return (size,) * len(RUNS)


def static(dim):
    return len(set(dim)) == 1


def each(function, *dims):
    return tuple(function(*sizes) for sizes in zip(*dims, strict=True))


def product(dims):
    return tuple(int(np.prod([dim[run] for dim in dims])) for run in range(len(RUNS)))


def broadcast(*shapes):
    """The common shape, or None if there is none."""
    try:
        runs = [
            np.broadcast_shapes(*([dim[run] for dim in shape] for shape in shapes))
            for run in range(len(RUNS))
        ]
    except ValueError:
        return None
    return tuple(zip(*runs, strict=True))


def spliced(shape, axis, *dims):
    return (*shape[:axis], *dims, *shape[axis + 1 :])


ONE = fixed(1)


@dataclass(frozen=True)
class Value:
    """A float tensor. Only an exact one is compared or rounded, where a last bit would show."""

    name: str
    shape: tuple
    exact: bool = True

    @property
    def rank(self):
        return len(self.shape)

    def info(self):
        return helper.make_tensor_value_info(self.name, FLOAT, [None] * self.rank)


class Generator:
    """Each move builds on a value and returns a new one, or None if it does not apply."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.opset = self.random.randint(11, 23)
        self.inputs, self.weights, self.nodes, self.values = [], [], [], []
        self.names = self.depth = 0
        self.empty_runs = EMPTY_RUNS
        self.sometimes_empty = []  # outputs, but too fragile in ONNX Runtime to build on
        self.moves = self.random.sample(MOVES, self.pick(2, 3, 5, 8, len(MOVES)))

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def name(self):
        self.names += 1
        return f"v{self.names}"

    def axis(self, axis, rank):
        return self.pick(axis, axis - rank)

    def nodes_of(self, count, op, *inputs, **attributes):
        outputs = [self.name() for _ in range(count)]
        inputs = [value.name if isinstance(value, Value) else value for value in inputs]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs

    def node(self, op, *inputs, **attributes):
        return self.nodes_of(1, op, *inputs, **attributes)[0]

    def constant(self, data, dtype=np.int64):
        array = np.asarray(data, dtype)
        if self.chance(0.3):
            return self.node("Constant", value=numpy_helper.from_array(array))
        self.weights.append(numpy_helper.from_array(array, self.name()))
        return self.weights[-1].name

    def weight(self, *sizes, choices=(-2, -1, -0.5, 0, 0.5, 1, 1.5, 2)):
        data = np.reshape(self.random.choices(choices, k=int(np.prod(sizes))), sizes)
        return Value(self.constant(data, np.float32), tuple(map(fixed, sizes)))

    def scalar(self, number):
        return self.constant(number, np.float32)

    def with_axes(self, op, x, axes, since=13, **attributes):
        if self.opset < since:
            return self.node(op, x, axes=axes, **attributes)
        return self.node(op, x, self.constant(axes), **attributes)

    def size(self, dim):
        """A vector of one size: a constant, or read from some value that has that dimension."""
        sources = [(v, i) for v in self.values for i, other in enumerate(v.shape) if other == dim]
        if static(dim) and (not sources or self.chance(0.8)):
            return self.constant(dim[:1])
        x, axis = self.pick(*sources)
        if self.opset >= 15 and self.chance(0.3):
            return self.node("Shape", x, start=self.axis(axis, x.rank), end=axis + 1)
        shape = self.node("Shape", x)
        if self.chance(0.3):
            return self.node("Slice", shape, self.constant([axis]), self.constant([axis + 1]))
        index = self.constant(self.axis(axis, x.rank))
        return self.with_axes("Unsqueeze", self.node("Gather", shape, index), [0])

    def sizes(self, entries):
        """A shape from numbers, dimensions and names of vectors."""
        if all(isinstance(entry, int) for entry in entries):
            return self.constant(entries)
        makers = {int: lambda n: self.constant([n]), tuple: self.size, str: str}
        return self.node("Concat", *(makers[type(e)](e) for e in entries), axis=0)

    def operand(self, x, choices=None):
        """A constant that broadcasts with x, and may widen it."""
        sizes = [dim[0] if static(dim) and self.chance(0.4) else 1 for dim in x.shape]
        if self.chance(0.15):
            sizes = [self.pick(1, 2) if dim == ONE else 1 for dim in (ONE, *x.shape)]
        sizes = sizes[self.random.randint(0, len(sizes)) :]
        return self.weight(*sizes, choices=choices) if choices else self.weight(*sizes)

    def partner(self, x):
        fitting = [v for v in self.values if broadcast(v.shape, x.shape) is not None]
        return self.pick(*fitting) if fitting and self.chance(0.6) else self.operand(x)

    def elementwise(self, op, *operands, before=()):
        shape = broadcast(*(v.shape for v in operands))
        return Value(self.node(op, *before, *operands), shape, all(v.exact for v in operands))

    def reshape(self, x):
        rest, shape, entries = list(x.shape), [], []
        if self.chance(0.15):
            self.random.shuffle(rest)
        while rest:
            dim = rest.pop(0)
            if rest and self.chance(0.3):
                other = rest.pop(0)
                shape.append(product([dim, other]))
                entries.append(
                    shape[-1][0]
                    if static(shape[-1])
                    else self.node("Mul", self.size(dim), self.size(other))
                )
            elif static(dim) and dim[0] % 2 == 0 and self.chance(0.4):
                shape += [fixed(2), fixed(dim[0] // 2)]
                entries += [2, dim[0] // 2]
            elif dim != ONE or self.chance():
                shape.append(dim)
                entries.append(dim[0] if static(dim) else dim)
            if self.chance(0.1):
                shape.append(ONE)
                entries.append(1)
        literal = self.opset >= 14 and self.chance(0.3)
        for i, (old, new) in enumerate(zip(x.shape, shape, strict=False)):
            if old == new and not literal and self.chance():
                entries[i] = 0
        if entries and self.chance():
            entries[self.random.randrange(len(entries))] = -1
            if literal:
                self.empty_runs = []  # with allowzero, the standard forbids 0 beside -1
        name = self.node("Reshape", x, self.sizes(entries), **({"allowzero": 1} if literal else {}))
        return Value(name, tuple(shape), x.exact)

    def reshape_like(self, x):
        like = self.pick(*(v for v in self.values if product(v.shape) == product(x.shape)))
        return Value(self.node("Reshape", x, self.node("Shape", like)), like.shape, x.exact)

    def transpose(self, x):
        if x.rank < 2:
            return None
        if self.chance(0.15):
            return Value(self.node("Transpose", x), x.shape[::-1], x.exact)
        perm = self.random.sample(range(x.rank), x.rank)
        return Value(self.node("Transpose", x, perm=perm), tuple(x.shape[i] for i in perm), x.exact)

    def squeeze(self, x):
        ones = [i for i, dim in enumerate(x.shape) if dim == ONE]
        if ones and all(static(dim) for dim in x.shape) and self.chance(0.3):
            return Value(self.node("Squeeze", x), tuple(d for d in x.shape if d != ONE), x.exact)
        if ones and self.chance(0.7):
            axes = self.random.sample(ones, self.random.randint(1, len(ones)))
            name = self.with_axes("Squeeze", x, [self.axis(i, x.rank) for i in axes])
            return Value(name, tuple(d for i, d in enumerate(x.shape) if i not in axes), x.exact)
        rank = x.rank + self.pick(1, 1, 2)
        axes, rest = self.random.sample(range(rank), rank - x.rank), iter(x.shape)
        name = self.with_axes("Unsqueeze", x, [self.axis(i, rank) for i in axes])
        return Value(name, tuple(ONE if i in axes else next(rest) for i in range(rank)), x.exact)

    def flatten(self, x):
        if not x.rank:
            return None
        axis = self.random.randint(-x.rank, x.rank)
        shape = product(x.shape[:axis]), product(x.shape[axis:])
        return Value(self.node("Flatten", x, axis=axis), shape, x.exact)

    def expand(self, x):
        dims = [ONE, fixed(2), *(dim for v in self.values for dim in v.shape)]
        wider = (ONE,) * self.pick(0, 0, 1) + x.shape
        target = [self.pick(*dims) if dim == ONE else self.pick(dim, ONE) for dim in wider]
        target = target[self.pick(0, 0, 1) :]
        entries = [dim[0] if static(dim) else dim for dim in target]
        name = self.node("Expand", x, self.sizes(entries))
        return Value(name, broadcast(x.shape, target), x.exact)

    def tile(self, x):
        if not x.rank:
            return None
        repeats = [self.pick(1, 1, 1, 2) for _ in x.shape]
        shape = tuple(product([dim, fixed(n)]) for dim, n in zip(x.shape, repeats, strict=True))
        return Value(self.node("Tile", x, self.constant(repeats)), shape, x.exact)

    def slice(self, x):
        if not x.rank:
            return None
        shape, rows = list(x.shape), []
        for axis in self.random.sample(range(x.rank), min(x.rank, self.pick(1, 1, 2))):
            step = self.pick(1, 1, 1, 1, 2, -1, -2)
            start, end = self.pick(0, 0, 0, 1, 2, -1, -2, -9), self.pick(END, END, 1, 2, 3, 6, -1)
            if step < 0:
                start, end = self.pick(-1, -1, 0, 1, 3, 9), self.pick(-END, -END, 0, 1, -1, -3)
            if step > 0 and self.chance(0.15):
                end = self.pick(*x.shape)
            ends = end if isinstance(end, tuple) else fixed(end)
            pairs = zip(shape[axis], ends, strict=True)
            shape[axis] = tuple(len(range(size)[start:stop:step]) for size, stop in pairs)
            rows.append((start, end, self.axis(axis, x.rank), step))
        columns = [list(column) for column in zip(*rows, strict=True)]
        if set(columns[3]) == {1} and self.chance():
            columns.pop()
        return Value(self.node("Slice", x, *map(self.sizes, columns)), tuple(shape), x.exact)

    def gather(self, x):
        if not x.rank:
            return None
        axis = self.random.randrange(x.rank)
        least = min(x.shape[axis])
        some = [self.random.randrange(-least, least) for _ in range(2)]
        indices = np.array(self.pick(some[0], some[:1], some, range(least)))
        name = self.node("Gather", x, self.constant(indices), axis=self.axis(axis, x.rank))
        return Value(name, spliced(x.shape, axis, *map(fixed, indices.shape)), x.exact)

    def split(self, x):
        """Cut an axis in two, by Split or by Slices, and perhaps join it again."""
        axes = [i for i, dim in enumerate(x.shape) if static(dim) and dim[0] > 1]
        if not axes:
            return None
        axis = self.pick(*axes)
        size, written = x.shape[axis][0], self.axis(axis, x.rank)
        cut = self.random.randrange(1, size)
        if self.chance():
            bounds = ([0], [cut], [written]), ([cut], [self.pick(size, END)], [written])
            names = [self.node("Slice", x, *map(self.constant, row)) for row in bounds]
        elif cut == (size + 1) // 2 and self.opset >= 18:
            names = self.nodes_of(2, "Split", x, axis=written, num_outputs=2)
        elif 2 * cut == size:
            names = self.nodes_of(2, "Split", x, axis=written)
        elif self.opset < 13:
            names = self.nodes_of(2, "Split", x, axis=written, split=[cut, size - cut])
        else:
            names = self.nodes_of(2, "Split", x, self.constant([cut, size - cut]), axis=written)
        for name, part in zip(names, (cut, size - cut), strict=True):
            self.values.append(Value(name, spliced(x.shape, axis, fixed(part)), x.exact))
        if self.chance():
            return self.values[-1]
        return replace(x, name=self.node("Concat", *names[:: self.pick(1, -1)], axis=axis))

    def concat(self, x):
        if not x.rank:
            return None
        axis = self.random.randrange(x.rank)
        rest = spliced(x.shape, axis)
        fitting = [v for v in self.values if v.rank == x.rank and spliced(v.shape, axis) == rest]
        if all(map(static, rest)):
            sizes = spliced([dim[0] for dim in x.shape], axis, self.pick(0, 1))
            fitting.append(self.weight(*sizes))
        parts = [x, *self.random.choices(fitting, k=self.pick(0, 1, 1, 2))]
        self.random.shuffle(parts)
        total = each(lambda *sizes: sum(sizes), *(v.shape[axis] for v in parts))
        name = self.node("Concat", *parts, axis=self.axis(axis, x.rank))
        return Value(name, spliced(x.shape, axis, total), all(v.exact for v in parts))

    def pad(self, x, untouched=0):
        if not x.rank:
            return None
        mode = self.pick("constant", "constant", "constant", "edge")
        amounts = self.pick((0,), (0, 0, 1, 2), (0, 1), (0, 0, 1, -1 if mode == "constant" else 1))
        pads = [[self.pick(*amounts) * (i >= untouched) for i in range(x.rank)] for _ in range(2)]
        edges = list(zip(x.shape, *pads, strict=True))
        if any(min(dim) + min(a, 0) + min(b, 0) < 1 for dim, a, b in edges):
            return None
        shape = tuple(tuple(size + a + b for size in dim) for dim, a, b in edges)
        fill = [self.scalar(self.pick(0, 0, 1))] if self.chance() else []
        if self.opset >= 18 and untouched < x.rank and self.chance(0.3):
            axes = self.random.sample(range(untouched, x.rank), x.rank - untouched)
            pads = [[side[i] for i in axes] for side in pads]
            fill = [*(fill or [""]), self.constant([self.axis(i, x.rank) for i in axes])]
        name = self.node("Pad", x, self.constant(pads[0] + pads[1]), *fill, mode=mode)
        return Value(name, shape, x.exact)

    def cast(self, x):
        # ONNX Runtime merges chains of Casts, and can then lose a value that a subgraph reads.
        if any(move.__name__.endswith(("branch", "loop")) for move in self.moves):
            return replace(
                x, name=self.node("Neg", self.node("Cast", self.node("Neg", x), to=FLOAT))
            )
        types = [FLOAT, TensorProto.DOUBLE]
        if x.exact:
            types += [INT, TensorProto.INT32, BOOL]
        name = x
        for to in self.random.choices(types, k=self.pick(1, 2)):
            name = self.node("Cast", name, to=to)
        if self.opset >= 15 and self.chance(0.3):
            return replace(x, name=self.node("CastLike", name, x))
        return replace(x, name=self.node("Cast", name, to=FLOAT))

    def in_integers(self, x):
        if not x.exact:
            return None
        dtype = np.dtype(self.pick(np.int32, np.int64))
        name = self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
        for _ in range(self.pick(1, 2, 3)):
            op = self.pick("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Sign", "Cast")
            if op == "Cast":
                narrow = self.pick(TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, BOOL)
                name = self.node(op, name, to=narrow)
                name = self.node(op, name, to=helper.np_dtype_to_tensor_dtype(dtype))
            elif op in ("Neg", "Abs", "Sign"):
                name = self.node(op, name)
            else:
                number = self.constant(self.pick(1, 1, -1, 2, -3, 100), dtype)
                options = {"fmod": self.pick(0, 1)} if op == "Mod" else {}
                name = self.node(op, name, number, **options)
        return replace(x, name=self.node("Cast", name, to=FLOAT))

    def measure(self, x):
        """Sizes as data, so that a wrongly inferred shape becomes a wrong result."""
        if not x.rank:
            return None
        if self.chance():
            return Value(self.node("Cast", self.node("Shape", x), to=FLOAT), (fixed(x.rank),))
        dim, start, step = self.pick(*x.shape), self.pick(0, 0, 1, -2), self.pick(1, 1, 2, -1)
        bounds = [self.constant(start), self.with_axes("Squeeze", self.size(dim), [0])]
        name = self.node("Range", *bounds[:: 1 if step > 0 else -1], self.constant(step))
        length = tuple(len(range(start, size, abs(step))) for size in dim)
        return Value(self.node("Cast", name, to=FLOAT), (length,))

    def integer(self, depth=2):
        """Arithmetic on sizes, with signs that tell truncation from flooring."""
        if not depth:
            dims = [dim for v in self.values for dim in v.shape]
            if dims and self.chance(0.7):
                return self.size(self.pick(*dims))
            return self.constant([self.pick(-3, -1, 0, 1, 2, 5)])
        a, b = (self.integer(self.random.randrange(depth)) for _ in range(2))
        op = self.pick(
            "Add", "Sub", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Neg", "Abs", "Where"
        )
        if op in ("Div", "Mod"):
            return self.node(op, a, self.constant([self.pick(1, 2, 3, -2)]))
        if op in ("Neg", "Abs"):
            return self.node(op, a)
        if op == "Where":
            test = self.node(self.pick("Equal", "Less", "Greater"), a, b)
            return self.node(op, test, self.integer(0), a)
        return self.node("Sub" if op in ("Max", "Min") and self.opset < 12 else op, a, b)

    def shape_arithmetic(self, x):
        if self.chance(0.2):
            size = Value(self.node("Cast", self.node("Size", x), to=FLOAT), ())
            return self.elementwise("Sub", x, size)
        number = Value(self.node("Cast", self.integer(3), to=FLOAT), (ONE,))
        return self.elementwise("Add", x, number)

    def filled(self, x):
        fill = numpy_helper.from_array(np.array([self.pick(0, 1, 2)], np.float32))
        like = self.partner(x)
        full = self.node("ConstantOfShape", self.node("Shape", like), value=fill)
        return self.elementwise(self.pick("Add", "Mul"), x, Value(full, like.shape))

    def neutral(self, x):
        op, number = self.pick(("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1), ("Mul", 0))
        operands = [x, self.operand(x, (number,))]
        return self.elementwise(op, *operands[:: 1 if op == "Div" else self.pick(1, -1)])

    def binary(self, x):
        op = self.pick("Add", "Add", "Sub", "Mul", "Mul", "Min", "Max", "Sum", "Div", "Pow")
        if op in ("Div", "Pow"):
            choices = (2, -4, 0.5) if op == "Div" else (self.pick(1, 2, 2),)
            return replace(self.elementwise(op, x, self.operand(x, choices)), exact=False)
        if op in ("Min", "Max", "Sum") and self.chance(0.2):
            return self.elementwise(op, x)
        return self.elementwise(op, *[x, self.partner(x)][:: self.pick(1, -1)])

    def unary(self, x):
        smooth = ("Sigmoid", "Tanh", "Erf", "HardSigmoid", "LeakyRelu")
        steps = ("Floor", "Ceil", "Round", "Sign") if x.exact else ()
        op = self.pick("Neg", "Neg", "Abs", "Relu", "Identity", "Dropout", *smooth, *steps)
        name = self.node(op, self.node(op, x) if self.chance(0.3) else x)
        return Value(name, x.shape, x.exact and op not in smooth)

    def normalize(self, x):
        """LayerNorm and RMSNorm spelled out, and things that only look like them."""
        if not x.rank or not x.exact:
            return None
        axes = self.pick([-1], [x.rank - 1], self.random.sample(range(x.rank), min(2, x.rank)))
        bounded = self.node("Clip", x, self.scalar(-4), self.scalar(4))
        if self.chance():
            bounded = self.node("Sub", bounded, self.with_axes("ReduceMean", bounded, axes, 18))
        square = self.node(*self.pick(("Mul", bounded, bounded), ("Pow", bounded, self.scalar(2))))
        mean = self.with_axes("ReduceMean", square, self.pick(axes, axes, axes, [0]), 18)
        root = self.node("Sqrt", self.node("Add", mean, self.scalar(self.pick(0.01, 1))))
        if self.chance():
            return self.affine(Value(self.node("Div", bounded, root), x.shape, False))
        name = self.node("Mul", bounded, self.node("Reciprocal", root))
        return self.affine(Value(name, x.shape, False))

    def along_axis(self, x):
        if not x.rank or not x.exact:
            return None
        axis, flag = self.random.randrange(x.rank), self.pick(0, 1)
        written = self.axis(axis, x.rank)
        if self.chance():
            options = {"exclusive": flag, "reverse": self.pick(0, 1)}
            return replace(x, name=self.node("CumSum", x, self.constant(written), **options))
        options = {"select_last_index": self.pick(0, 1)} if self.opset >= 12 else {}
        name = self.node(self.pick("ArgMax", "ArgMin"), x, axis=written, keepdims=flag, **options)
        return Value(self.node("Cast", name, to=FLOAT), spliced(x.shape, axis, *[ONE] * flag))

    def clip(self, x):
        low, high = (self.scalar(self.pick(-1, 0, 0, 0.5, 2)) for _ in range(2))
        op, *bounds = self.pick(
            ("Relu",),
            ("Clip", low),
            ("Clip", "", high),
            ("Clip", low, high),
            ("Max", low),
            ("Min", high),
        )
        return replace(x, name=self.node(op, x, *bounds))

    def negated(self, condition):
        for _ in range(self.pick(0, 0, 1, 2)):
            condition = self.node("Not", condition)
        return condition

    def where(self, x):
        if x.exact and self.chance(0.6):
            shape = x.shape
            test = self.node(self.pick("Less", "Greater", "Equal"), x, self.scalar(0.5))
        else:
            flags = self.operand(x, self.pick((0,), (1,), (0, 1)))
            shape, test = flags.shape, self.node("Cast", flags, to=BOOL)
        operands = [x, self.partner(x)][:: self.pick(1, -1)]
        result = self.elementwise("Where", *operands, before=[self.negated(test)])
        shape = broadcast(result.shape, shape)
        return None if shape is None else replace(result, shape=shape)

    def threshold(self, x):
        """Arithmetic that rounds, and then a step that shows its last digit."""
        if not x.exact:
            return None
        if x.rank and static(x.shape[-1]) and self.chance():
            counts = self.weight(x.shape[-1][0], 2, choices=(1, 1, 3))
            x = Value(self.node("MatMul", x, counts), (*x.shape[:-1], fixed(2)))
        # Each round comes back to x but for rounding, and so lands on the steps.
        name = x
        for _ in range(self.pick(1, 2)):
            number = self.pick(3, 7, 25, 0.1, 1e-3)
            rounds = (
                (("Div", number), ("Mul", number)),
                (("Mul", number), ("Mul", 1 / number)),
                (("Add", number), ("Sub", number)),
                (("Add", 1 / number), ("Add", -1 / number)),
            )
            for op, operand in self.pick(*rounds):
                name = self.node(op, name, self.scalar(operand))
        step = self.pick("Floor", "Ceil", "Sign", "Cast", "Equal", "Less", "Greater")
        if step == "Cast":
            name = self.node(step, name, to=self.pick(INT, TensorProto.INT32, BOOL))
        elif step in ("Equal", "Less", "Greater"):
            name = self.node(step, name, self.pick(x, self.scalar(self.pick(0, 0.5, 1, 2))))
        else:
            name = self.node(step, name)
        return replace(x, name=self.node("Neg", self.node("Cast", name, to=FLOAT)))

    def attend(self, x):
        """Attention over x, with keys and a mask from any values that fit."""
        if x.rank not in (3, 4) or not static(x.shape[-1]):
            return None
        fits = [
            v
            for v in self.values
            if v.rank == x.rank
            and v.shape[-1] == x.shape[-1]
            and broadcast(v.shape[:-2], x.shape[:-2]) is not None
        ]
        keys = self.pick(x, *fits)
        q, k = (self.node("Tanh", v) for v in (x, keys))
        turned = self.node("Transpose", k, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        scores = self.node("Mul", self.node("MatMul", q, turned), self.scalar(0.5))
        lead = broadcast(x.shape[:-2], keys.shape[:-2])
        shape = (*lead, x.shape[-2], keys.shape[-2])
        masks = [v for v in self.values if v.exact and broadcast(v.shape, shape) == shape]
        for mask in self.random.sample(masks, min(len(masks), self.pick(0, 1, 1, 2))):
            keep, low = self.node("Less", mask, self.scalar(0.5)), self.scalar(-1e38)
            if self.chance():
                scores = self.node("Where", keep, scores, low)
            else:
                scores = self.node("Add", scores, self.node("Where", keep, self.scalar(0), low))
        weights = self.node("Softmax", scores, axis=-1)
        name = self.node("MatMul", weights, self.node("Sigmoid", keys))
        return Value(name, (*lead, *x.shape[-2:]), False)

    def reduce(self, x):
        if not x.rank:
            return None
        op, axis = self.pick("ReduceSum", "ReduceMax", "ReduceMean"), self.random.randrange(x.rank)
        keep, since = self.pick(0, 1), 13 if op == "ReduceSum" else 18
        name = self.with_axes(op, x, [self.axis(axis, x.rank)], since, keepdims=keep)
        return Value(name, spliced(x.shape, axis, *[ONE] * keep), x.exact and op != "ReduceMean")

    def softmax(self, x):
        if not x.rank:
            return None
        bounded = self.node("Clip", x, self.scalar(-4), self.scalar(4))
        axis = self.random.randrange(-x.rank, x.rank)
        return Value(self.node("Softmax", bounded, axis=axis), x.shape, False)

    def batch_norm(self, x):
        if x.rank < 2 or not static(x.shape[1]):
            return None
        channels = x.shape[1][0]
        parameters = [self.weight(channels) for _ in range(3)]
        variance = self.weight(channels, choices=(0.5, 1, 3))
        name = self.node(
            "BatchNormalization", x, *parameters, variance, epsilon=self.pick(1e-5, 0.5)
        )
        return Value(name, x.shape, False)

    def affine(self, x):
        """What may be folded into the product before it."""
        for _ in range(self.pick(0, 1, 1, 2, 3)):
            self.values.append(x)
            op = self.pick("Mul", "Add", "Add", "Sub", "Div", None)
            if op is None:
                x = self.batch_norm(x) or x
            elif op == "Div":
                x = self.elementwise(op, x, self.operand(x, (2, -4, 0.5)))
            else:
                x = self.elementwise(op, *[x, self.operand(x)][:: self.pick(1, -1)])
        return x

    def matmul(self, x):
        if not x.rank:
            return None
        width = self.pick(1, 2, 4)
        if x.rank > 1 and static(x.shape[-2]) and self.chance(0.2):
            name = self.node("MatMul", self.weight(width, x.shape[-2][0]), x)
            shape = spliced(x.shape, x.rank - 2, fixed(width))
        elif static(x.shape[-1]):
            columns = self.pick([width], [width], [width], [])
            name = self.node("MatMul", x, self.weight(x.shape[-1][0], *columns))
            shape = (*x.shape[:-1], *map(fixed, columns))
        elif x.rank > 1:
            perm = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
            name = self.node("MatMul", x, self.node("Transpose", x, perm=perm))
            shape = (*x.shape[:-1], x.shape[-2])
        else:
            return None
        return self.affine(Value(name, shape, x.exact))

    def gemm(self, x):
        flip_a, flip_b, width = self.pick(0, 0, 1), self.pick(0, 1), self.pick(1, 2, 4)
        if x.rank != 2 or not static(x.shape[1 - flip_a]):
            return None
        weight = self.weight(*[x.shape[1 - flip_a][0], width][:: -1 if flip_b else 1])
        bias = [self.weight(*self.pick([], [width], [1, width]))] if self.chance(0.7) else []
        factors = {"alpha": self.pick(1.0, 1.0, 0.5), "beta": self.pick(1.0, 1.0, 2.0, 0.0)}
        name = self.node("Gemm", x, weight, *bias, transA=flip_a, transB=flip_b, **factors)
        return self.affine(Value(name, (x.shape[flip_a], fixed(width)), x.exact))

    def conv(self, x):
        if x.rank not in (3, 4) or not static(x.shape[1]):
            return None
        if self.chance(0.4):
            x = self.pad(x, self.pick(2, 2, 2, 0)) or x
        channels, space = x.shape[1][0], x.shape[2:]
        group, each_group = self.pick(1, channels), self.pick(1, 2)
        kernel, strides, before, after = (
            [self.pick(*choices) for _ in space]
            for choices in ((1, 2, 3), (1, 1, 2), (0, 1), (0, 1))
        )
        dilations = [self.pick(1, 1, 1, 2) for _ in space]
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
        rows = list(zip(space, spans, strides, before, after, strict=True))
        options = {
            "group": group,
            "strides": strides,
            "pads": before + after,
            "dilations": dilations,
        }
        if self.chance(0.3):
            op, weight = "ConvTranspose", self.weight(channels, each_group, *kernel)
            extra = self.pick(0, 0, min(strides) - 1)
            options["output_padding"] = [extra] * len(space)
            dims = [tuple((n - 1) * s + k - a - b + extra for n in d) for d, k, s, a, b in rows]
        else:
            op, weight = "Conv", self.weight(group * each_group, channels // group, *kernel)
            dims = [tuple((n + a + b - k) // s + 1 for n in dim) for dim, k, s, a, b in rows]
            if max(dilations) == 1 and self.chance(0.2):
                options |= {"pads": None, "auto_pad": self.pick("SAME_UPPER", "SAME_LOWER")}
                dims = [tuple(-(-n // s) for n in dim) for dim, _, s, _, _ in rows]
        if min(map(min, dims)) < 1:
            return None
        width = group * each_group
        bias = [self.weight(width, choices=self.pick((0,), (-1, 2)))] if self.chance() else []
        name = self.node(op, x, weight, *bias, **options)
        return self.affine(Value(name, (x.shape[0], fixed(width), *dims), x.exact))

    def sequence(self, x):
        if x.rank and self.chance():
            axis, keep = self.random.randrange(x.rank), self.pick(0, 1)
            items = self.node("SplitToSequence", x, axis=self.axis(axis, x.rank), keepdims=keep)
            if self.chance(0.3):
                name = self.node("ConcatFromSequence", items, axis=axis, new_axis=1 - keep)
                return replace(x, name=name)
            name = self.node("SequenceAt", items, self.constant(self.pick(0, -1)))
            return Value(name, spliced(x.shape, axis, *[ONE] * keep), x.exact)
        alike = [v for v in self.values if v.shape == x.shape]
        exact, length = all(v.exact for v in alike), self.pick(1, 2, 3)
        items = self.node("SequenceConstruct", *self.random.choices(alike, k=length))
        for _ in range(self.pick(0, 1, 2)):
            at = [self.constant(self.random.randrange(-length, length))] if self.chance() else []
            if length > 1 and self.chance():
                items, length = self.node("SequenceErase", items, *at), length - 1
            else:
                items, length = self.node("SequenceInsert", items, x, *at), length + 1
        if self.chance():
            at = self.constant(self.random.randrange(-length, length))
            return Value(self.node("SequenceAt", items, at), x.shape, exact)
        axis = self.random.randint(0, x.rank)
        name = self.node("ConcatFromSequence", items, axis=axis, new_axis=1)
        return Value(name, (*x.shape[:axis], fixed(length), *x.shape[axis:]), exact)

    def body(self, x, inputs=(), count=1):
        """A subgraph whose `count` results have the shape of x."""
        outer = self.nodes, self.values
        self.nodes, self.values = [], [*self.values, x]
        self.depth += 1
        self.grow(self.pick(0, 1, 2, 4))
        alike = [v for v in self.values if v.shape == x.shape]
        chosen = [self.pick(alike[-1], self.pick(*alike)) for _ in range(count)]
        results = [replace(v, name=self.node("Identity", v)).info() for v in chosen]
        graph = helper.make_graph(self.nodes, self.name(), inputs, results)
        self.depth -= 1
        self.nodes, self.values = outer
        return graph

    def branch(self, x):
        if self.depth > 1:
            return None
        if self.chance(0.4):
            test = self.constant(self.chance(), bool)
        else:
            test = self.node(self.pick("Less", "Equal"), self.integer(1), self.integer(0))
        count = self.pick(1, 2)
        bodies = {side: self.body(x, count=count) for side in ("then_branch", "else_branch")}
        names = self.nodes_of(count, "If", self.negated(test), **bodies)
        return Value(self.pick(*names), x.shape, False)

    def loop(self, x):
        if self.depth:
            return None
        info = helper.make_tensor_value_info
        index, going, still = self.name(), self.name(), self.name()
        states = [Value(self.name(), x.shape, False) for _ in range(2)]
        inputs = [info(index, INT, []), info(going, BOOL, []), *(v.info() for v in states)]
        self.values.append(states[0])
        body = self.body(states[1], inputs, count=3)
        self.values.pop()
        if self.chance(0.7):
            body.node.append(helper.make_node("Identity", [going], [still]))
        else:
            self.weights.append(numpy_helper.from_array(np.array(1, np.int64), self.name()))
            body.node.append(helper.make_node("Less", [index, self.weights[-1].name], [still]))
        body.output.insert(0, info(still, BOOL, []))
        trips, start = self.pick(0, 1, 2, 2), self.constant(True, bool)
        other = self.pick(*(v for v in self.values if v.shape == x.shape))
        *last, stacked = self.nodes_of(3, "Loop", self.constant(trips), start, x, other, body=body)
        if trips and self.chance(0.3):
            return Value(stacked, (fixed(trips), *x.shape), False)
        return Value(self.pick(*last), x.shape, False)

    def growing_loop(self, x):
        """State whose shape changes, for a number of trips that depends on a size."""
        if not x.rank or self.depth:
            return None
        info, axis, trips = helper.make_tensor_value_info, self.random.randrange(x.rank), x.shape[0]
        index, going, still = self.name(), self.name(), self.name()
        old, new = Value(self.name(), x.shape), Value(self.name(), x.shape)
        nodes = [
            helper.make_node("Identity", [going], [still]),
            helper.make_node("Concat", [old.name, x.name], [new.name], axis=axis),
        ]
        inputs = [info(index, INT, []), info(going, BOOL, []), old.info()]
        body = helper.make_graph(nodes, self.name(), inputs, [info(still, BOOL, []), new.info()])
        count = self.with_axes("Squeeze", self.size(trips), [0])
        name = self.node("Loop", count, self.constant(True, bool), x, body=body)
        grown = each(lambda size, n: size * (n + 1), x.shape[axis], trips)
        return Value(name, spliced(x.shape, axis, grown), x.exact)

    def uneven_branch(self, x):
        """Branches whose results differ in shape."""
        if not x.rank:
            return None
        other, dim = self.pick(*(v for v in self.values if v.rank == x.rank)), self.pick(*x.shape)
        bodies = {}
        for side, value in (("then_branch", x), ("else_branch", other)):
            result = replace(value, name=self.name())
            node = helper.make_node("Identity", [value.name], [result.name])
            bodies[side] = helper.make_graph([node], self.name(), [], [result.info()])
        name = self.node("If", self.node("Less", self.size(dim), self.constant([3])), **bodies)
        pairs = zip(x.shape, other.shape, strict=True)
        shape = tuple(each(lambda n, a, b: a if n < 3 else b, dim, *pair) for pair in pairs)
        return Value(name, shape, x.exact and other.exact)

    def duplicate(self, x):
        makers = [n for n in self.nodes if n.output == [x.name] and not list(subgraphs(n))]
        if not makers:
            return None
        name = self.node(makers[0].op_type, *makers[0].input)
        self.nodes[-1].attribute.extend(makers[0].attribute)
        return self.elementwise(self.pick("Add", "Mul", "Max"), x, replace(x, name=name))

    def grow(self, steps):
        for _ in range(4 * steps):
            if not steps:
                break
            x = self.values[-1] if self.chance(0.8) else self.pick(*self.values)
            before = len(self.nodes), len(self.values)
            move = self.pick(*self.moves)
            y = move(self, x)
            if y and y.rank <= 5 and 0 < min(product(y.shape)) <= max(product(y.shape)) <= 4000:
                self.values.append(y)
                steps -= 1
            elif y and move is Generator.slice and not self.depth:
                self.sometimes_empty.append(y)
            else:
                del self.nodes[before[0] :], self.values[before[1] :]

    def model(self):
        for _ in range(self.pick(1, 2, 3)):
            dims = [
                self.pick(*NAMED, 1, 1, 2, 2, 3, 4, 4, 6)
                for _ in range(self.pick(1, 2, 2, 3, 3, 4))
            ]
            if self.values and self.chance(0.4):
                self.values.append(self.weight(*(2 if dim in NAMED else dim for dim in dims)))
            else:
                self.inputs.append(helper.make_tensor_value_info(self.name(), FLOAT, dims))
                shape = tuple(NAMED.get(dim) or fixed(dim) for dim in dims)
                self.values.append(Value(self.inputs[-1].name, shape))
        self.values.append(self.elementwise("Identity", self.values[-1]))
        self.grow(self.random.randint(3, 14))
        made = {name for node in self.nodes for name in node.output}
        used = {name for node in self.nodes for name in node.input}
        outputs = {
            v.name: v.info()
            for v in self.values + self.sometimes_empty
            if v.name in made and (v.name not in used or v == self.values[-1] or self.chance(0.1))
        }
        graph = helper.make_graph(self.nodes, "random", self.inputs, outputs.values(), self.weights)
        return helper.make_model_gen_version(
            graph, opset_imports=[helper.make_opsetid("", self.opset)]
        )


MOVES = [
    getattr(Generator, name)
    for name in (
        *("reshape", "reshape", "reshape_like", "transpose", "transpose", "transpose", "squeeze"),
        *("flatten", "expand", "tile", "slice", "slice", "gather", "split", "concat", "pad"),
        *("cast", "shape_arithmetic", "filled", "neutral", "binary", "binary", "unary", "clip"),
        *("where", "reduce", "softmax", "batch_norm", "matmul", "gemm", "conv", "conv"),
        *("sequence", "branch", "uneven_branch", "loop", "growing_loop", "duplicate"),
        *("in_integers", "measure", "measure", "normalize", "along_axis"),
        *("threshold", "threshold", "attend"),
    )
]


def feeds(model, sizes):
    """Multiples of a half, so that most arithmetic on them is exact in any order.

    `sizes` gives the size of each name, or is a function that draws one for each axis.
    """
    generator, arrays = np.random.default_rng(0), {}
    size_of = sizes if callable(sizes) else sizes.get
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        shape = [size_of(d.dim_param) if d.dim_param else d.dim_value for d in dims]
        arrays[value.name] = np.asarray(generator.integers(-4, 5, shape) / 2, np.float32)
    return arrays
