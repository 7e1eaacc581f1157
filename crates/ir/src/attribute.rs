//! The compile-time arguments of nodes.

use std::sync::Arc;

use bytes::Bytes;

use crate::{BlockId, DType, Name, Notes, SparseTensor, Tensor, Type};

#[derive(Clone, Debug, PartialEq)]
pub struct Attribute {
    pub name: Name,
    pub value: AttrValue,
    /// For an attribute that holds types, the denotations of one after the other.
    pub notes: Option<Box<Notes>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AttrValue {
    Float(f32),
    Int(i64),
    String(Bytes),
    Tensor(Tensor),
    Graph(BlockId),
    Sparse(Arc<SparseTensor>),
    Type(Type),
    Floats(Vec<f32>),
    Ints(Vec<i64>),
    Strings(Vec<Bytes>),
    Tensors(Vec<Tensor>),
    Graphs(Vec<BlockId>),
    Sparses(Vec<Arc<SparseTensor>>),
    Types(Vec<Type>),
    /// In a function's body: the caller's attribute of this name.
    Reference(Name, AttrKind),
}

macro_rules! kinds {
    ($($variant:ident = $code:literal, $name:literal;)*) => {
        /// The type of an attribute. The discriminants are ONNX's codes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum AttrKind { $($variant = $code),* }

        impl AttrKind {
            pub fn name(self) -> &'static str {
                match self { $(AttrKind::$variant => $name),* }
            }

            pub fn from_name(name: &str) -> Option<AttrKind> {
                match name { $($name => Some(AttrKind::$variant),)* _ => None }
            }

            pub fn from_code(code: i32) -> Option<AttrKind> {
                match code { $($code => Some(AttrKind::$variant),)* _ => None }
            }
        }

        impl AttrValue {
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
