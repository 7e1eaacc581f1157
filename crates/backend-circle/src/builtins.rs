//! The numbers of Circle's schema: versions, tables of options, and element types.

use graphlathe_ir::DType;

use self::Field::{Byte, Choice, Flag, Float, Int, IntAt, Unused};
use crate::opcode::{NO_ACTIVATION, Opcode, SAME, VALID};

/// The values of the enums that attributes spell as text, each at the index of its code.
const ACTIVATIONS: &[&str] =
    &[NO_ACTIVATION, Opcode::RELU.name(), "RELU_N1_TO_1", Opcode::RELU6.name()];
const PADDINGS: &[&str] = &[SAME, VALID];

/// One slot of a table of options, and the attribute that fills it.
#[derive(Clone, Copy)]
pub enum Field {
    Int(&'static str),
    /// One element of a list.
    IntAt(&'static str, usize),
    Flag(&'static str),
    Float(&'static str),
    /// A string, which is written as its position in this list.
    Choice(&'static str, &'static [&'static str]),
    /// A byte that is the same for every node.
    Byte(u8),
    /// A slot that is left out.
    Unused,
}

const ACTIVATION: Field = Choice("activation", ACTIVATIONS);
const PADDING: Field = Choice("padding", PADDINGS);
// An attribute lists the height first, but Circle's tables have the width first.
const KERNEL_W: Field = IntAt("kernel", 1);
const KERNEL_H: Field = IntAt("kernel", 0);
const STRIDE_W: Field = IntAt("strides", 1);
const STRIDE_H: Field = IntAt("strides", 0);
const DILATION_W: Field = IntAt("dilations", 1);
const DILATION_H: Field = IntAt("dilations", 0);
/// Says that the scales of int16 operands need not be powers of two.
const ANY_SCALE: Field = Byte(0);
/// The code of i64 among the element types.
const INT64: u8 = 4;

/// The oldest version of an operator that runtimes still register.
pub fn version(opcode: Opcode) -> i32 {
    if opcode == Opcode::BROADCAST_TO { 2 } else { 1 }
}

/// The layout of an operator's table of options.
pub struct OptionsTable {
    /// Its place in the schema's union of all such tables.
    pub tag: u8,
    pub fields: &'static [Field],
}

/// `None` for an operator without options.
pub fn options(opcode: Opcode) -> Option<OptionsTable> {
    use Opcode::*;
    let table = |tag: u8, fields: &'static [Field]| Some(OptionsTable { tag, fields });
    match opcode {
        CONV_2D => table(1, &[PADDING, STRIDE_W, STRIDE_H, ACTIVATION, DILATION_W, DILATION_H]),
        DEPTHWISE_CONV_2D => table(
            2,
            &[PADDING, STRIDE_W, STRIDE_H, Int("multiplier"), ACTIVATION, DILATION_W, DILATION_H],
        ),
        AVERAGE_POOL_2D | MAX_POOL_2D => {
            table(5, &[PADDING, STRIDE_W, STRIDE_H, KERNEL_W, KERNEL_H, ACTIVATION])
        }
        FULLY_CONNECTED => table(8, &[ACTIVATION]),
        SOFTMAX => table(9, &[Float("beta")]),
        CONCATENATION => table(10, &[Int("axis")]),
        ADD => table(11, &[ACTIVATION, ANY_SCALE]),
        RESIZE_BILINEAR => {
            table(15, &[Unused, Unused, Flag("align_corners"), Flag("half_pixel_centers")])
        }
        MUL => table(21, &[ACTIVATION]),
        GATHER => table(23, &[Int("axis")]),
        MEAN | REDUCE_MAX | REDUCE_PROD | SUM => table(27, &[Flag("keep_dims")]),
        SUB => table(28, &[ACTIVATION, ANY_SCALE]),
        DIV => table(29, &[ACTIVATION]),
        STRIDED_SLICE => table(32, &[]),
        SPLIT => table(35, &[Int("num_splits")]),
        ARG_MAX => table(40, &[Byte(INT64)]),
        ARG_MIN => table(57, &[Byte(INT64)]),
        LEAKY_RELU => table(75, &[Float("alpha")]),
        DEPTH_TO_SPACE => table(94, &[Int("block_size")]),
        BATCH_MATMUL => table(101, &[Flag("adjoint_lhs"), Flag("adjoint_rhs")]),
        GELU => table(116, &[Flag("approximate")]),
        _ => None,
    }
}

/// The code of an element type.
pub fn tensor_type(dtype: DType) -> Option<u8> {
    Some(match dtype {
        DType::F32 => 0,
        DType::I32 => 2,
        DType::U8 => 3,
        DType::I64 => INT64,
        DType::Bool => 6,
        DType::I16 => 7,
        DType::I8 => 9,
        _ => return None,
    })
}
