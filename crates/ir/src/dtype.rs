//! Element types.

use std::fmt;

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $name:literal, $bits:literal;)*) => {
        /// The type of a tensor's elements. The discriminants are ONNX's codes, which operators
        /// such as Cast carry in attributes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum DType {
            $(#[doc = concat!("`", $name, "` in the text form.")] $variant = $code),*
        }

        impl DType {
            /// Every element type, in the order of the codes.
            pub const ALL: &[DType] = &[$(DType::$variant),*];

            /// The spelling in the text form.
            pub fn name(self) -> &'static str {
                match self { $(DType::$variant => $name),* }
            }

            /// The width of one element; 0 for strings.
            pub fn bits(self) -> usize {
                match self { $(DType::$variant => $bits),* }
            }

            /// The inverse of [`DType::code`]; `None` for 0, which ONNX uses for an undefined type.
            pub fn from_code(code: i64) -> Option<DType> {
                match code { $($code => Some(DType::$variant),)* _ => None }
            }

            /// The inverse of [`DType::name`].
            pub fn from_name(name: &str) -> Option<DType> {
                match name { $($name => Some(DType::$variant),)* _ => None }
            }
        }
    };
}

dtypes! {
    F32 = 1, "f32", 32;
    U8 = 2, "u8", 8;
    I8 = 3, "i8", 8;
    U16 = 4, "u16", 16;
    I16 = 5, "i16", 16;
    I32 = 6, "i32", 32;
    I64 = 7, "i64", 64;
    Str = 8, "str", 0;
    Bool = 9, "bool", 8;
    F16 = 10, "f16", 16;
    F64 = 11, "f64", 64;
    U32 = 12, "u32", 32;
    U64 = 13, "u64", 64;
    C64 = 14, "c64", 64;
    C128 = 15, "c128", 128;
    BF16 = 16, "bf16", 16;
    F8E4M3FN = 17, "f8e4m3fn", 8;
    F8E4M3FNUZ = 18, "f8e4m3fnuz", 8;
    F8E5M2 = 19, "f8e5m2", 8;
    F8E5M2FNUZ = 20, "f8e5m2fnuz", 8;
    U4 = 21, "u4", 4;
    I4 = 22, "i4", 4;
    F4E2M1 = 23, "f4e2m1", 4;
    F8E8M0 = 24, "f8e8m0", 8;
    U2 = 25, "u2", 2;
    I2 = 26, "i2", 2;
    F6E2M3 = 27, "f6e2m3", 6;
    F6E3M2 = 28, "f6e3m2", 6;
}

impl DType {
    /// The number that stands for this type in ONNX.
    pub fn code(self) -> i64 {
        self as i64
    }

    /// f16, bf16, f32 or f64: the types that ordinary arithmetic takes.
    pub fn is_float(self) -> bool {
        matches!(self, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
    }

    /// f16 or bf16.
    pub fn is_half(self) -> bool {
        matches!(self, DType::F16 | DType::BF16)
    }

    /// The smallest and largest value of an integer type.
    pub fn integer_range(self) -> Option<(i128, i128)> {
        use DType::*;
        match self {
            U2 | U4 | U8 | U16 | U32 | U64 => Some((0, (1 << self.bits()) - 1)),
            I2 | I4 | I8 | I16 | I32 | I64 => {
                Some((-(1 << (self.bits() - 1)), (1 << (self.bits() - 1)) - 1))
            }
            _ => None,
        }
    }

    /// Signed or unsigned, of any width. Bool is not an integer.
    pub fn is_integer(self) -> bool {
        self.integer_range().is_some()
    }

    /// The bytes that `count` packed elements take, unless that overflows.
    pub fn byte_len(self, count: usize) -> Option<usize> {
        Some(count.checked_mul(self.bits())?.div_ceil(8))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
