//! The parts of the exported program's JSON that a translation needs.

use graphlathe_ir::{DType, Dim, Name, Type};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::source::SourceLine;
use crate::sympy;

#[derive(Deserialize)]
pub struct Program {
    pub graph_module: GraphModule,
    pub schema_version: SchemaVersion,
    #[serde(default)]
    pub torch_version: String,
    /// The sizes that it was exported for, by symbol or by expression.
    #[serde(default)]
    range_constraints: FxHashMap<Name, SizeRange>,
}

#[derive(Deserialize)]
struct SizeRange {
    min_val: Option<f64>,
}

impl Program {
    /// The least value of each symbolic size that has one.
    pub fn minimums(&self) -> FxHashMap<Name, i64> {
        let ranges = self.range_constraints.iter();
        ranges.filter_map(|(symbol, range)| Some((symbol.clone(), range.min_val? as i64))).collect()
    }
}

#[derive(Clone, Copy, Deserialize)]
pub struct SchemaVersion {
    pub major: i64,
    pub minor: i64,
}

#[derive(Deserialize)]
pub struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
}

#[derive(Deserialize)]
pub struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: FxHashMap<Name, TensorMeta>,
}

#[derive(Deserialize)]
pub struct Node {
    target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    #[serde(default)]
    pub metadata: Metadata,
    name: Option<Name>,
}

#[derive(Default, Deserialize)]
pub struct Metadata {
    #[serde(default)]
    pub stack_trace: SourceLine,
}

#[derive(Deserialize)]
pub struct NamedArgument {
    pub name: Name,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub struct Named {
    pub name: Name,
}

#[derive(Deserialize)]
pub struct Subgraph {
    pub name: Name,
    pub graph: Graph,
}

/// The variants are named as in the file.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::enum_variant_names)]
pub enum Argument {
    AsNone(IgnoredAny),
    AsBool(bool),
    AsBools(Vec<bool>),
    AsInt(i64),
    AsInts(Vec<i64>),
    AsFloat(Float),
    AsFloats(Vec<Float>),
    AsComplex {
        real: Float,
        imag: Float,
    },
    AsString(String),
    AsScalarType(ScalarType),
    AsTensor(Named),
    AsTensors(Vec<Named>),
    /// The name of a symbolic number, inside `AsSymInt`, `AsSymFloat` or `AsSymBool`.
    AsName(Name),
    AsSymInt(Box<Argument>),
    AsSymFloat(Box<Argument>),
    AsSymBool(Box<Argument>),
    AsOptionalTensor(Box<Argument>),
    #[serde(alias = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools")]
    AsOptionalTensors(Vec<Argument>),
    AsGraph(Box<Subgraph>),
    #[serde(alias = "as_device", alias = "as_layout", alias = "as_memory_format")]
    #[serde(alias = "as_strings", alias = "as_custom_obj", alias = "as_operator")]
    #[serde(alias = "as_nested_tensors", alias = "as_int_lists", alias = "as_float_lists")]
    #[serde(alias = "as_string_to_argument")]
    Other(IgnoredAny),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "JsonFloat")]
pub struct Float(pub f64);

/// A float as the file has it. Infinities and NaN are strings.
#[derive(Deserialize)]
#[serde(untagged)]
enum JsonFloat {
    Number(f64),
    Text(String),
}

/// PyTorch's code for an element type.
#[derive(Clone, Copy, Deserialize, PartialEq)]
pub struct ScalarType(i64);

#[derive(Deserialize)]
pub struct TensorMeta {
    pub dtype: ScalarType,
    pub sizes: Vec<SymInt>,
    pub strides: Vec<SymInt>,
    pub storage_offset: SymInt,
    pub device: Device,
    layout: i64,
}

#[derive(Deserialize, PartialEq)]
pub struct Device {
    r#type: Name,
    index: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SymInt {
    AsInt(i64),
    AsExpr { expr_str: Box<str>, hint: Option<Box<SymInt>> },
}

#[derive(Deserialize)]
pub struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputSpec {
    #[serde(alias = "constant_input")]
    UserInput(IgnoredAny),
    #[serde(alias = "buffer", alias = "tensor_constant")]
    Parameter {
        #[serde(alias = "buffer_name", alias = "tensor_constant_name")]
        parameter_name: Name,
    },
    #[serde(alias = "token")]
    CustomObj(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputSpec {
    #[serde(alias = "loss_output")]
    UserOutput(IgnoredAny),
    #[serde(alias = "parameter_mutation")]
    BufferMutation {
        #[serde(alias = "parameter_name")]
        buffer_name: Name,
    },
    UserInputMutation {
        user_input_name: Name,
    },
    #[serde(alias = "gradient_to_user_input", alias = "token")]
    GradientToParameter(IgnoredAny),
}

impl Node {
    /// The operator with its namespace and overload: `aten.add.Tensor`.
    pub fn operator(&self) -> &str {
        self.target.strip_prefix("torch.ops.").unwrap_or(&self.target)
    }

    /// Older archives name only a node's results.
    pub fn name(&self) -> &str {
        let first_result = || self.outputs.first()?.name();
        self.name.as_ref().or_else(first_result).map_or("node", Name::as_str)
    }
}

impl Argument {
    /// The name of one tensor or symbolic number.
    pub fn name(&self) -> Option<&Name> {
        use Argument::*;
        match self {
            AsTensor(Named { name }) | AsName(name) => Some(name),
            AsSymInt(inner) | AsSymFloat(inner) | AsSymBool(inner) | AsOptionalTensor(inner) => {
                inner.name()
            }
            _ => None,
        }
    }

    /// That name, or those in a list of tensors.
    pub fn names(&self) -> Vec<&Name> {
        match self {
            Argument::AsTensors(list) => list.iter().map(|tensor| &tensor.name).collect(),
            other => other.name().into_iter().collect(),
        }
    }

    /// The element type that stands for a symbolic number.
    pub fn symbol_dtype(&self) -> Option<DType> {
        match self {
            Argument::AsSymInt(_) => Some(DType::I64),
            Argument::AsSymFloat(_) => Some(DType::F64),
            Argument::AsSymBool(_) => Some(DType::Bool),
            _ => None,
        }
    }
}

impl TryFrom<JsonFloat> for Float {
    type Error = std::num::ParseFloatError;

    fn try_from(float: JsonFloat) -> Result<Float, Self::Error> {
        match float {
            JsonFloat::Number(number) => Ok(Float(number)),
            JsonFloat::Text(text) => text.parse().map(Float),
        }
    }
}

impl ScalarType {
    /// For a complex type, that of its parts. `None` for a code that is not known.
    pub fn dtype(self) -> Option<DType> {
        Some(match self.0 {
            1 => DType::U8,
            2 => DType::I8,
            3 => DType::I16,
            4 => DType::I32,
            5 => DType::I64,
            6 | 9 => DType::F16,
            7 | 10 => DType::F32,
            8 | 11 => DType::F64,
            12 => DType::Bool,
            13 => DType::BF16,
            28 => DType::U16,
            29 => DType::F8E4M3FN,
            30 => DType::F8E5M2,
            31 => DType::F8E4M3FNUZ,
            32 => DType::F8E5M2FNUZ,
            34 => DType::U32,
            35 => DType::U64,
            _ => return None,
        })
    }
}

impl TensorMeta {
    /// The code of the dense layout.
    const STRIDED: i64 = 7;
    /// PyTorch's own limit.
    const MAX_RANK: usize = 64;

    pub fn is_complex(&self) -> bool {
        (9..=11).contains(&self.dtype.0)
    }

    /// The tensor's type, or why it has none in the IR. A complex one gets an axis for its parts.
    pub fn ty(&self) -> Result<Type, String> {
        let Some(dtype) = self.dtype.dtype() else {
            return Err(format!("the element type {} is not known", self.dtype.0));
        };
        if self.layout != Self::STRIDED {
            return Err("only dense tensors are read".into());
        }
        let is_negative = |size: &SymInt| matches!(size, SymInt::AsInt(..0));
        if self.sizes.len() > Self::MAX_RANK || self.sizes.iter().any(is_negative) {
            return Err("the tensor has a negative size, or more than 64 axes".into());
        }
        let parts_axis = if self.is_complex() { Some(Dim::Fixed(2)) } else { None };
        Ok(Type::tensor(dtype, self.sizes.iter().map(SymInt::dim).chain(parts_axis)))
    }
}

impl SymInt {
    pub fn dim(&self) -> Dim {
        match self {
            SymInt::AsInt(number) => Dim::Fixed(*number),
            SymInt::AsExpr { expr_str, .. } => sympy::parse(expr_str),
        }
    }

    /// The value with the example inputs. A size that depends on data has none.
    pub fn example(&self) -> Option<i64> {
        match self {
            SymInt::AsInt(number) => Some(*number),
            SymInt::AsExpr { hint, .. } => hint.as_ref()?.example(),
        }
    }
}
