//! The compile-time arguments of nodes.

use std::sync::Arc;

use bytes::Bytes;

use crate::{BlockId, DType, Name, Notes, SparseTensor, Tensor, Type};

/// A named argument of a node, fixed when the model is made.
#[derive(Clone, Debug, PartialEq)]
pub struct Attribute {
    /// Unique among the node's attributes.
    pub name: Name,
    /// What it is set to.
    pub value: AttrValue,
    /// For an attribute that holds types, the denotations of one after the other.
    pub notes: Option<Box<Notes>>,
}

/// What an attribute can hold: one item, a list of them, or a reference.
#[derive(Clone, Debug, PartialEq)]
pub enum AttrValue {
    /// An f32, whatever the type of the node's operands.
    Float(f32),
    /// An integer. Flags and the codes of element types are held so too.
    Int(i64),
    /// Text, which need not be UTF-8.
    String(Bytes),
    /// A dense tensor.
    Tensor(Tensor),
    /// A subgraph, as a block of the node's own graph.
    Graph(BlockId),
    /// A sparse tensor.
    Sparse(Arc<SparseTensor>),
    /// A type, such as that of an empty optional.
    Type(Type),
    /// A list of floats.
    Floats(Vec<f32>),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of strings.
    Strings(Vec<Bytes>),
    /// A list of dense tensors.
    Tensors(Vec<Tensor>),
    /// A list of subgraphs.
    Graphs(Vec<BlockId>),
    /// A list of sparse tensors.
    Sparses(Vec<Arc<SparseTensor>>),
    /// A list of types.
    Types(Vec<Type>),
    /// In a function's body: the caller's attribute of this name.
    Reference(Name, AttrKind),
}

macro_rules! kinds {
    ($($variant:ident = $code:literal, $name:literal;)*) => {
        /// The type of an attribute. The discriminants are ONNX's codes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum AttrKind {
            $(#[doc = concat!("`", $name, "` in the text form.")] $variant = $code),*
        }

        impl AttrKind {
            /// The spelling in the text form and in operator tables.
            pub fn name(self) -> &'static str {
                match self { $(AttrKind::$variant => $name),* }
            }

            /// The inverse of [`AttrKind::name`].
            pub fn from_name(name: &str) -> Option<AttrKind> {
                match name { $($name => Some(AttrKind::$variant),)* _ => None }
            }

            /// The kind that has this code in ONNX.
            pub fn from_code(code: i32) -> Option<AttrKind> {
                match code { $($code => Some(AttrKind::$variant),)* _ => None }
            }
        }

        impl AttrValue {
            /// For a reference, the kind that it declares.
            pub fn kind(&self) -> AttrKind {
                match self {
                    $(AttrValue::$variant(_) => AttrKind::$variant,)*
                    AttrValue::Reference(_, kind) => *kind,
                }
            }
        }
    };
}

kinds! {
    Float = 1, "float";
    Int = 2, "int";
    String = 3, "string";
    Tensor = 4, "tensor";
    Graph = 5, "graph";
    Floats = 6, "floats";
    Ints = 7, "ints";
    Strings = 8, "strings";
    Tensors = 9, "tensors";
    Graphs = 10, "graphs";
    Sparse = 11, "sparse_tensor";
    Sparses = 12, "sparse_tensors";
    Type = 13, "type_proto";
    Types = 14, "type_protos";
}

impl Attribute {
    /// An attribute without notes. [`attrs!`](crate::attrs) makes a list of them.
    pub fn new(name: impl Into<Name>, value: impl Into<AttrValue>) -> Attribute {
        Attribute { name: name.into(), value: value.into(), notes: None }
    }
}

impl AttrValue {
    /// The subgraphs that this holds.
    pub fn blocks(&self) -> &[BlockId] {
        match self {
            AttrValue::Graph(block) => std::slice::from_ref(block),
            AttrValue::Graphs(blocks) => blocks,
            _ => &[],
        }
    }

    pub(crate) fn blocks_mut(&mut self) -> &mut [BlockId] {
        match self {
            AttrValue::Graph(block) => std::slice::from_mut(block),
            AttrValue::Graphs(blocks) => blocks,
            _ => &mut [],
        }
    }

    /// The dense tensors that this holds, the parts of sparse ones included.
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            AttrValue::Tensor(tensor) => vec![tensor],
            AttrValue::Tensors(tensors) => tensors.iter().collect(),
            AttrValue::Sparse(sparse) => vec![&sparse.values, &sparse.indices],
            AttrValue::Sparses(list) => list.iter().flat_map(|s| [&s.values, &s.indices]).collect(),
            _ => Vec::new(),
        }
    }
}

macro_rules! conversions {
    ($($from:ty => |$x:ident| $value:expr,)*) => {
        $(impl From<$from> for AttrValue {
            fn from($x: $from) -> AttrValue { $value }
        })*
    };
}

conversions! {
    f32 => |x| AttrValue::Float(x),
    i64 => |x| AttrValue::Int(x),
    DType => |x| AttrValue::Int(x.code()),
    &str => |x| AttrValue::String(Bytes::copy_from_slice(x.as_bytes())),
    Tensor => |x| AttrValue::Tensor(x),
    BlockId => |x| AttrValue::Graph(x),
    Vec<f32> => |x| AttrValue::Floats(x),
    Vec<i64> => |x| AttrValue::Ints(x),
}

/// A list of attributes: `attrs![axis = -1, mode = "linear"]`.
#[macro_export]
macro_rules! attrs {
    ($($name:ident = $value:expr),* $(,)?) => {
        vec![$($crate::Attribute::new(stringify!($name), $value)),*]
    };
}
