//! Adds typed ONNX nodes to a graph, so that a rule reads like the formula that it spells.
//!
//! Adding a node never fails on the spot. The first invalid one is remembered, and the translator
//! asks for it after each rule.

mod shaping;
mod sizes;
mod tails;
mod value;

use std::cell::{Cell, RefCell};

use graphlathe_ir::dialect::{self, STANDARD, Schema};
use graphlathe_ir::infer::infer_node;
use graphlathe_ir::{
    Attribute, BlockId, DType, Graph, Name, NodeId, Operator, Place, Tensor, Type, ValueId, attrs,
};
use graphlathe_rewrite::bounds::BoundsTable;
use rustc_hash::FxHashMap;

use crate::call::is_among;
use sizes::Sizes;
pub use value::Val;

/// ONNX or ONNX Runtime lacks these for bool and for some integers of under 32 bits.
const NEED_32_BITS: &str = "ArgMax ArgMin Clip CumSum Einsum MatMul Max Min Neg Pad Pow ReduceMax \
    ReduceMin ReduceProd ReduceSum TopK Trilu Where";
/// ONNX lacks these for bool.
const NEED_NUMBERS: &str = "Abs Add Greater GreaterOrEqual Less LessOrEqual Mul Sign Sub";

pub struct Builder {
    pub graph: RefCell<Graph>,
    pub opset: i64,
    block: Cell<BlockId>,
    failure: RefCell<Option<String>>,
    made: RefCell<Made>,
    bounds: RefCell<BoundsTable>,
    sizes: RefCell<Sizes>,
    /// For each accurate form of a function, the short one that it can replace.
    short_forms: RefCell<FxHashMap<ValueId, ValueId>>,
}

/// What has been added, and has no name yet.
#[derive(Default)]
pub struct Made {
    pub nodes: Vec<NodeId>,
    pub constants: Vec<ValueId>,
}

/// An input of a new node.
pub enum Operand<'a> {
    Value(Val<'a>),
    Absent,
    /// A scalar of the type that the other operands imply, or else of the first one's type.
    Float(f64),
    /// A scalar of the type that the other operands imply, or else an i64.
    Int(i64),
    Ints(Vec<i64>),
    /// An i64 vector, from scalars.
    Sizes(Vec<Val<'a>>),
}

/// Adds a node whose first input is a [`Val`], and gives its result: `op!(Softmax(x; axis = -1))`.
/// `op!(2 of TopK(x, [3]))` gives several. See [`Operand`] for the other inputs.
macro_rules! op {
    ($name:ident $arguments:tt) => { op!(1 of $name $arguments)[0] };
    ($count:tt of $name:ident($x:expr $(, $input:expr)* $(; $($key:ident = $value:expr),*)?)) => {{
        let first: $crate::build::Val<'_> = $x;
        let inputs = vec![first.into() $(, $crate::build::Operand::from($input))*];
        let attributes = graphlathe_ir::attrs![$($($key = $value),*)?];
        first.builder.emit(stringify!($name), inputs, attributes, $count)
    }};
}
pub(crate) use op;

impl Builder {
    /// `minimums` has the least value of each symbolic size.
    pub fn new(opset: i64, minimums: FxHashMap<Name, i64>) -> Builder {
        Builder {
            graph: RefCell::default(),
            opset,
            block: Cell::new(Graph::MAIN),
            failure: RefCell::default(),
            made: RefCell::default(),
            bounds: RefCell::default(),
            sizes: RefCell::new(Sizes::new(minimums)),
            short_forms: RefCell::default(),
        }
    }

    pub fn val(&self, id: ValueId) -> Val<'_> {
        Val { builder: self, id }
    }

    /// The block that new nodes go into.
    pub fn block(&self) -> BlockId {
        self.block.get()
    }

    /// Returns the block that was current.
    pub fn switch_to(&self, block: BlockId) -> BlockId {
        self.block.replace(block)
    }

    pub fn take_made(&self) -> Made {
        self.made.take()
    }

    /// Fails if an invalid node was added since the last call.
    pub fn check(&self) -> Result<(), String> {
        self.failure.take().map_or(Ok(()), Err)
    }

    fn fail(&self, cause: String) {
        self.failure.borrow_mut().get_or_insert(cause);
    }

    /// A value that nothing defines.
    pub fn placeholder(&self, ty: Type) -> Val<'_> {
        self.val(self.graph.borrow_mut().add_value(self.block(), "", ty))
    }

    pub fn input(&self, name: &str, ty: Type) -> Val<'_> {
        self.val(self.graph.borrow_mut().add_input(self.block(), name, ty))
    }

    pub fn constant(&self, tensor: Tensor) -> Val<'_> {
        let id = self.graph.borrow_mut().add_constant(self.block(), "", tensor);
        self.made.borrow_mut().constants.push(id);
        self.val(id)
    }

    pub fn int(&self, number: i64) -> Val<'_> {
        self.constant(Tensor::scalar(number))
    }

    pub fn scalar(&self, dtype: DType, number: f64) -> Val<'_> {
        self.constant(Tensor::scalar(number)).cast(dtype)
    }

    /// An i64 vector of scalars.
    pub fn vector<'a>(&'a self, sizes: &[Val<'a>]) -> Val<'a> {
        let piece = |size: &Val<'a>| match size.fixed() {
            Some(size) => self.constant(Tensor::vector(&[size])),
            None => size.cast(DType::I64).unsqueeze(0),
        };
        match sizes.iter().map(|size| size.fixed()).collect::<Option<Vec<_>>>() {
            Some(sizes) => self.constant(Tensor::vector(&sizes)),
            None => self.concat(sizes.iter().map(piece), 0),
        }
    }

    pub fn concat<'a>(&'a self, parts: impl IntoIterator<Item = Val<'a>>, axis: i64) -> Val<'a> {
        let parts: Vec<_> = parts.into_iter().map(Operand::Value).collect();
        match parts[..] {
            [Operand::Value(only)] => only,
            _ => self.emit("Concat", parts, attrs![axis = axis], 1)[0],
        }
    }

    /// Adds a standard node with `count` results.
    pub fn emit<'a>(
        &'a self,
        name: &str,
        inputs: Vec<Operand<'a>>,
        attributes: Vec<Attribute>,
        count: usize,
    ) -> Vec<Val<'a>> {
        let Some(schema) = dialect::schema(STANDARD, name, self.opset) else {
            self.fail(format!("opset {} has no {name}", self.opset));
            return vec![self.placeholder(Type::Unknown); count];
        };
        let mut inputs = self.materialize(schema, inputs);
        let narrow = widen(schema, &mut inputs);
        let results = self.add_node(schema, &inputs, attributes, count);
        let restore = |(index, result): (usize, Val<'a>)| match (narrow, schema.output(index)) {
            (Some((dtype, variable)), Some(formal)) if formal.variable == variable => {
                result.cast(dtype)
            }
            _ => result,
        };
        results.into_iter().enumerate().map(restore).collect()
    }

    fn materialize<'a>(
        &'a self,
        schema: &Schema,
        inputs: Vec<Operand<'a>>,
    ) -> Vec<Option<Val<'a>>> {
        let variable = |index: usize| schema.input(index).map(|formal| formal.variable);
        let typed = inputs.iter().enumerate().filter_map(|(index, input)| match input {
            Operand::Value(value) => Some((variable(index), value.dtype())),
            _ => None,
        });
        let typed: Vec<_> = typed.collect();
        let first = typed.first().map_or(DType::F32, |(_, dtype)| *dtype);
        let value = |(index, input)| {
            let peer = typed.iter().find(|(own, _)| *own == variable(index)).map(|(_, d)| *d);
            Some(match input {
                Operand::Value(value) => value,
                Operand::Absent => return None,
                Operand::Float(number) => self.scalar(peer.unwrap_or(first), number),
                Operand::Int(number) => self.int(number).cast(peer.unwrap_or(DType::I64)),
                Operand::Ints(numbers) => self.constant(Tensor::vector(&numbers)),
                Operand::Sizes(sizes) => self.vector(&sizes),
            })
        };
        let mut values: Vec<_> = inputs.into_iter().enumerate().map(value).collect();
        while values.pop_if(|value| value.is_none()).is_some() {}
        values
    }

    fn add_node(
        &self,
        schema: &'static Schema,
        inputs: &[Option<Val<'_>>],
        attributes: Vec<Attribute>,
        count: usize,
    ) -> Vec<Val<'_>> {
        let results: Vec<_> = (0..count).map(|_| self.placeholder(Type::Unknown)).collect();
        let graph = &mut *self.graph.borrow_mut();
        let node = graph.add_node(
            Place::End(self.block()),
            Operator::Known(schema),
            inputs.iter().map(|input| input.map(|input| input.id)),
            attributes,
            results.iter().map(|result| Some(result.id)),
        );
        self.made.borrow_mut().nodes.push(node);
        let valid = infer_node(graph, node)
            .and_then(|()| schema.check_node(&graph[node], |value| &graph[value].ty));
        if let Err(cause) = valid {
            self.fail(format!("its {} would be invalid: {cause}", schema.name));
        }
        results
    }
}

/// Casts the data inputs to i32 if the operator lacks their type. Returns it and its variable.
fn widen(schema: &Schema, inputs: &mut [Option<Val<'_>>]) -> Option<(DType, usize)> {
    let first = usize::from(schema.name == "Where");
    let dtype = (*inputs.get(first)?)?.dtype();
    let among = |names| is_among(names, schema.name);
    let lacks = match dtype {
        DType::Bool => among(NEED_32_BITS) || among(NEED_NUMBERS),
        // Only a quantizer's clip has these types often, and that must stay next to its quantizer.
        DType::U8 | DType::I8 if schema.name == "Clip" => false,
        _ => dtype.is_integer() && dtype.bits() < 32 && among(NEED_32_BITS),
    };
    let variable = schema.input(first).filter(|_| lacks)?.variable;
    for input in inputs[first..].iter_mut().flatten().filter(|input| input.dtype() == dtype) {
        *input = input.cast(DType::I32);
    }
    Some((dtype, variable))
}

macro_rules! operands {
    ($($from:ty => |$x:ident| $operand:expr,)*) => {
        $(impl<'a> From<$from> for Operand<'a> {
            fn from($x: $from) -> Operand<'a> { $operand }
        })*
    };
}

operands! {
    Val<'a> => |x| Operand::Value(x),
    Option<Val<'a>> => |x| x.map_or(Operand::Absent, Operand::Value),
    f64 => |x| Operand::Float(x),
    i64 => |x| Operand::Int(x),
    Vec<i64> => |x| Operand::Ints(x),
    [i64; 1] => |x| Operand::Ints(x.into()),
    Vec<Val<'a>> => |x| Operand::Sizes(x),
}
