//! Element types as NumPy and PyTorch name them.

use graphlathe_ir::DType;

/// The names that NumPy and PyTorch share. Only PyTorch has `bfloat16`.
const NAMES: [(DType, &str); 15] = [
    (DType::Bool, "bool"),
    (DType::F16, "float16"),
    (DType::BF16, "bfloat16"),
    (DType::F32, "float32"),
    (DType::F64, "float64"),
    (DType::I8, "int8"),
    (DType::I16, "int16"),
    (DType::I32, "int32"),
    (DType::I64, "int64"),
    (DType::U8, "uint8"),
    (DType::U16, "uint16"),
    (DType::U32, "uint32"),
    (DType::U64, "uint64"),
    (DType::C64, "complex64"),
    (DType::C128, "complex128"),
];

/// What Python calls a numeric element type.
pub fn python_name(dtype: DType) -> Option<&'static str> {
    NAMES.iter().find(|(own, _)| *own == dtype).map(|(_, name)| *name)
}

/// The inverse of [`python_name`].
pub fn python_dtype(name: &str) -> Option<DType> {
    NAMES.iter().find(|(_, own)| *own == name).map(|(dtype, _)| *dtype)
}
