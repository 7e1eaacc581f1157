//! One use of a PyTorch operator, as its rule sees it.

use std::cell::Cell;

use graphlathe_ir::{DType, Dim, Name, Type};

use crate::build::{Builder, Val};
use crate::program::{Subgraph, TensorMeta};

/// An error says why this use of the operator has no translation.
pub type Lowered<T> = Result<T, String>;

/// Arguments that change no value, or whose effect shows in the type of the result.
const IGNORED_ARGUMENTS: &[&str] = &[
    "allow_tf32",
    "benchmark",
    "copy",
    "cudnn_enable",
    "cudnn_enabled",
    "deterministic",
    "device",
    "dtype",
    "half_to_float",
    "implicit",
    "layout",
    "memory_format",
    "momentum",
    "non_blocking",
    "out_dtype",
    "out_int32",
    "pin_memory",
    "scale_grad_by_freq",
    "sparse",
    "sparse_grad",
    "stable",
];

/// An argument, with its names resolved.
#[derive(Clone)]
pub enum Arg<'a> {
    None,
    Tensor(Val<'a>, &'a TensorMeta),
    /// A Python number that is known only at run time.
    Symbol(Val<'a>),
    Bool(bool),
    Int(i64),
    Float(f64),
    Complex([f64; 2]),
    Text(&'a str),
    DType(DType),
    List(Vec<Arg<'a>>),
    Graph(&'a Subgraph),
    Other,
}

/// An argument of a call, with its name in the operator's signature.
#[derive(Clone)]
pub struct NamedArg<'a> {
    pub name: &'a str,
    pub value: Arg<'a>,
    /// Whether the rule has read it.
    pub is_read: Cell<bool>,
}

/// One result, as PyTorch typed it.
#[derive(Clone)]
pub struct Output<'a> {
    pub name: &'a Name,
    pub ty: Type,
    /// `None` for a Python number.
    pub meta: Option<&'a TensorMeta>,
}

/// One use of an operator. A rule reads its arguments through this, and adds nodes to `builder`.
#[derive(Clone)]
pub struct Call<'a> {
    pub builder: &'a Builder,
    /// The operator's name in the table of rules.
    pub name: &'static str,
    pub args: Vec<NamedArg<'a>>,
    pub outputs: Vec<Output<'a>>,
}

/// An argument's name, or its position. Those with defaults may be left out, so they go by name.
pub trait Key: Copy + std::fmt::Debug {
    fn matches(self, position: usize, name: &str) -> bool;
}

impl Key for usize {
    fn matches(self, position: usize, _: &str) -> bool {
        self == position
    }
}

impl Key for &str {
    fn matches(self, _: usize, name: &str) -> bool {
        self == name
    }
}

/// What a rule can read an argument as.
pub trait FromArg<'a>: Sized {
    fn from_arg(arg: &Arg<'a>, builder: &'a Builder) -> Option<Self>;
}

/// Fails with `reason` unless `condition` holds.
pub fn ensure(condition: bool, reason: &str) -> Lowered<()> {
    if condition { Ok(()) } else { Err(reason.into()) }
}

impl<'a> Arg<'a> {
    pub fn read<T: FromArg<'a>>(&self, builder: &'a Builder) -> Option<T> {
        T::from_arg(self, builder)
    }

    pub fn is_complex(&self) -> bool {
        match self {
            Arg::Tensor(_, meta) => meta.is_complex(),
            Arg::List(items) => items.iter().any(Arg::is_complex),
            other => matches!(other, Arg::Complex(_)),
        }
    }
}

impl<'a> NamedArg<'a> {
    pub fn new(name: &'a str, value: Arg<'a>) -> NamedArg<'a> {
        NamedArg { name, value, is_read: Cell::new(false) }
    }
}

impl Output<'_> {
    pub fn is_complex(&self) -> bool {
        self.meta.is_some_and(TensorMeta::is_complex)
    }
}

impl<'a> Call<'a> {
    /// Whether an argument or a result is complex.
    pub fn is_complex(&self) -> bool {
        self.args.iter().any(|arg| arg.value.is_complex())
            || self.outputs.iter().any(Output::is_complex)
    }

    /// `None` if it is left out or is Python's `None`.
    pub fn arg(&self, key: impl Key) -> Option<&Arg<'a>> {
        let mut args = self.args.iter().enumerate();
        let (_, arg) = args.find(|(position, arg)| key.matches(*position, arg.name))?;
        arg.is_read.set(true);
        match &arg.value {
            Arg::None => None,
            value => Some(value),
        }
    }

    /// Whether the argument is given, and is not `None`.
    pub fn has(&self, key: impl Key) -> bool {
        self.arg(key).is_some()
    }

    /// Says that these arguments do not matter here.
    pub fn ignore(&self, names: &[&str]) {
        for arg in &self.args {
            if names.contains(&arg.name) {
                arg.is_read.set(true);
            }
        }
    }

    /// Fails for an argument that the rule did not read, such as one that a newer PyTorch added.
    pub fn check_all_read(&self) -> Lowered<()> {
        for NamedArg { name, value, is_read } in &self.args {
            let is_given = !matches!(value, Arg::None);
            if is_given && !is_read.get() && !IGNORED_ARGUMENTS.contains(name) {
                return Err(format!("its argument {name:?} has no translation"));
            }
        }
        Ok(())
    }

    /// An optional argument. Fails if it is given but cannot be read as a `T`.
    pub fn opt<T: FromArg<'a>>(&self, key: impl Key) -> Lowered<Option<T>> {
        let Some(arg) = self.arg(key) else { return Ok(None) };
        match arg.read(self.builder) {
            Some(value) => Ok(Some(value)),
            None => Err(format!("its argument {key:?} is dynamic, or of an unexpected kind")),
        }
    }

    /// A required argument.
    pub fn get<T: FromArg<'a>>(&self, key: impl Key) -> Lowered<T> {
        self.opt(key)?.ok_or_else(|| format!("its argument {key:?} is missing"))
    }

    /// An argument, or else `default`.
    pub fn or<T: FromArg<'a>>(&self, key: impl Key, default: T) -> Lowered<T> {
        Ok(self.opt(key)?.unwrap_or(default))
    }

    /// A bool that is false by default.
    pub fn flag(&self, name: &str) -> Lowered<bool> {
        self.or(name, false)
    }

    /// A tensor, or a number as a scalar.
    pub fn val(&self, key: impl Key) -> Lowered<Val<'a>> {
        self.get(key)
    }

    /// A list of tensors or numbers.
    pub fn vals(&self, key: impl Key) -> Lowered<Vec<Val<'a>>> {
        self.get(key)
    }

    /// A tensor or number in the type of the result, which is how arithmetic promotes.
    pub fn typed(&self, key: impl Key) -> Lowered<Val<'a>> {
        Ok(self.val(key)?.cast(self.dtype()))
    }

    /// [`Call::typed`] for an optional argument.
    pub fn opt_typed(&self, key: impl Key) -> Lowered<Option<Val<'a>>> {
        Ok(self.opt::<Val>(key)?.map(|value| value.cast(self.dtype())))
    }

    /// The argument `dim`, as an axis of the first argument, counted from the front.
    pub fn axis(&self, default: i64) -> Lowered<i64> {
        self.val(0)?.axis(self.or("dim", default)?)
    }

    /// A list of axes of the first argument, counted from the front.
    pub fn axes(&self, key: impl Key) -> Lowered<Vec<i64>> {
        let x = self.val(0)?;
        self.or(key, Vec::new())?.into_iter().map(|axis| x.axis(axis)).collect()
    }

    /// The axes in the argument `dim` of a reduction. No list, or an empty one, means all axes.
    pub fn reduced_axes(&self) -> Lowered<Vec<i64>> {
        let listed = self.axes("dim")?;
        let rank = self.val(0)?.rank();
        Ok(if listed.is_empty() || rank == 0 { (0..rank).collect() } else { listed })
    }

    /// The axes in the argument `dim`, or all axes if it is left out. An empty list means none.
    pub fn axes_or_all(&self, x: Val<'a>) -> Lowered<Vec<i64>> {
        if self.has("dim") { self.axes("dim") } else { Ok((0..x.rank()).collect()) }
    }

    /// One number for each of `count` axes. One number alone stands for all.
    pub fn per_axis(&self, name: &str, count: i64, default: i64) -> Lowered<Vec<i64>> {
        let numbers = self.or(name, Vec::new())?;
        match numbers[..] {
            [] => Ok(vec![default; count as usize]),
            [only] => Ok(vec![only; count as usize]),
            _ if numbers.len() as i64 == count => Ok(numbers),
            _ => Err(format!("its argument {name:?} must have {count} numbers")),
        }
    }

    /// The element type of the first result.
    pub fn dtype(&self) -> DType {
        self.outputs.first().and_then(|output| output.ty.dtype()).unwrap_or(DType::F32)
    }

    /// The shape of the first result.
    pub fn dims(&self) -> &[Dim] {
        self.outputs.first().map(|output| output.ty.leaf_dims()).unwrap_or_default()
    }

    /// A scalar of the type of the result.
    pub fn scalar(&self, number: f64) -> Val<'a> {
        self.builder.scalar(self.dtype(), number)
    }
}

/// Implements [`FromArg`] for each type, from the kinds of argument that can be read as it.
macro_rules! readers {
    ($($target:ty { $($pattern:pat => $value:expr),* $(,)? })*) => {
        $(impl<'a> FromArg<'a> for $target {
            fn from_arg(arg: &Arg<'a>, _: &'a Builder) -> Option<$target> {
                match *arg { $($pattern => $value,)* _ => None }
            }
        })*
    };
}

/// Counts and axes. They are kept to 32 bits, so that a rule's arithmetic on them cannot overflow.
fn within_32_bits(number: i64) -> Option<i64> {
    i32::try_from(number).ok().map(i64::from)
}

readers! {
    i64 {
        Arg::Int(number) => within_32_bits(number),
        Arg::Symbol(value) => within_32_bits(value.fixed()?),
    }
    f64 {
        Arg::Float(number) => Some(number),
        Arg::Int(number) => Some(number as f64),
        Arg::Bool(flag) => Some(f64::from(flag)),
        Arg::Symbol(value) => value.item(),
    }
    bool { Arg::Bool(flag) => Some(flag), Arg::Int(number) => Some(number != 0) }
    &'a str { Arg::Text(text) => Some(text) }
    DType { Arg::DType(dtype) => Some(dtype) }
    &'a TensorMeta { Arg::Tensor(_, meta) => Some(meta) }
    &'a Subgraph { Arg::Graph(graph) => Some(graph) }
}

impl<'a> FromArg<'a> for Val<'a> {
    fn from_arg(arg: &Arg<'a>, builder: &'a Builder) -> Option<Val<'a>> {
        match *arg {
            Arg::Tensor(value, _) | Arg::Symbol(value) => Some(value),
            Arg::Bool(flag) => Some(builder.scalar(DType::Bool, flag.into())),
            Arg::Int(number) => Some(builder.int(number)),
            Arg::Float(number) => Some(builder.scalar(DType::F64, number)),
            _ => None,
        }
    }
}

impl<'a, T: FromArg<'a>> FromArg<'a> for Option<T> {
    fn from_arg(arg: &Arg<'a>, builder: &'a Builder) -> Option<Option<T>> {
        if matches!(arg, Arg::None) { Some(None) } else { T::from_arg(arg, builder).map(Some) }
    }
}

/// One item alone counts as a list.
impl<'a, T: FromArg<'a>> FromArg<'a> for Vec<T> {
    fn from_arg(arg: &Arg<'a>, builder: &'a Builder) -> Option<Vec<T>> {
        match arg {
            Arg::List(items) => items.iter().map(|item| T::from_arg(item, builder)).collect(),
            only => Some(vec![T::from_arg(only, builder)?]),
        }
    }
}
