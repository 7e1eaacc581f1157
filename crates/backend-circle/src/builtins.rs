//! The numbers of Circle's schema: opcodes, tables of options, and element types.

use graphlathe_ir::DType;

/// The values of the enums that attributes spell as text, each at the index of its code.
const ACTIVATIONS: &[&str] = &["NONE", "RELU", "RELU_N1_TO_1", "RELU6"];
const PADDINGS: &[&str] = &["SAME", "VALID"];

/// One slot of a table of options, and the attribute that fills it.
#[derive(Clone, Copy)]
pub enum Field {
    Int(&'static str),
    /// One element of a list.
    IntAt(&'static str, usize),
    Flag(&'static str),
    Float(&'static str),
    Choice(&'static str, &'static [&'static str]),
    /// A byte that is the same for every node.
    Byte(u8),
    /// A slot that is left out.
    Unused,
}

use Field::{Byte, Choice, Flag, Float, Int, IntAt, Unused};

const ACTIVATION: Field = Choice("activation", ACTIVATIONS);
const PADDING: Field = Choice("padding", PADDINGS);
// Lists are in the order of the axes, height first, and Circle's slots are in the other.
const STRIDE_W: Field = IntAt("strides", 1);
const STRIDE_H: Field = IntAt("strides", 0);
const DILATION_W: Field = IntAt("dilations", 1);
const DILATION_H: Field = IntAt("dilations", 0);
/// Says that the scales of int16 operands need not be powers of two.
const ANY_SCALE: Field = Byte(0);
const INT64: u8 = 4;

/// The opcode of an operator.
pub fn opcode(name: &str) -> Option<i32> {
    Some(match name {
        "ADD" => 0,
        "AVERAGE_POOL_2D" => 1,
        "CONCATENATION" => 2,
        "CONV_2D" => 3,
        "DEPTHWISE_CONV_2D" => 4,
        "DEPTH_TO_SPACE" => 5,
        "DEQUANTIZE" => 6,
        "FLOOR" => 8,
        "FULLY_CONNECTED" => 9,
        "LOGISTIC" => 14,
        "MAX_POOL_2D" => 17,
        "MUL" => 18,
        "RELU" => 19,
        "RELU6" => 21,
        "RESHAPE" => 22,
        "RESIZE_BILINEAR" => 23,
        "SOFTMAX" => 25,
        "TANH" => 28,
        "PAD" => 34,
        "GATHER" => 36,
        "TRANSPOSE" => 39,
        "MEAN" => 40,
        "SUB" => 41,
        "DIV" => 42,
        "STRIDED_SLICE" => 45,
        "EXP" => 47,
        "TOPK_V2" => 48,
        "SPLIT" => 49,
        "LOG_SOFTMAX" => 50,
        "CAST" => 53,
        "MAXIMUM" => 55,
        "ARG_MAX" => 56,
        "MINIMUM" => 57,
        "LESS" => 58,
        "NEG" => 59,
        "PADV2" => 60,
        "GREATER" => 61,
        "GREATER_EQUAL" => 62,
        "LESS_EQUAL" => 63,
        "SIN" => 66,
        "TILE" => 69,
        "EQUAL" => 71,
        "LOG" => 73,
        "SUM" => 74,
        "SQRT" => 75,
        "RSQRT" => 76,
        "POW" => 78,
        "ARG_MIN" => 79,
        "REDUCE_PROD" => 81,
        "REDUCE_MAX" => 82,
        "LOGICAL_OR" => 84,
        "LOGICAL_AND" => 86,
        "LOGICAL_NOT" => 87,
        "FLOOR_DIV" => 90,
        "FLOOR_MOD" => 95,
        "LEAKY_RELU" => 98,
        "ABS" => 101,
        "COS" => 108,
        "ELU" => 111,
        "QUANTIZE" => 114,
        "ROUND" => 116,
        "SELECT_V2" => 123,
        "BATCH_MATMUL" => 126,
        "BROADCAST_TO" => 130,
        "GELU" => 150,
        _ => return None,
    })
}

/// The oldest version of an operator that runtimes still register.
pub fn version(name: &str) -> i32 {
    if name == "BROADCAST_TO" { 2 } else { 1 }
}

/// The tag of an operator's table of options, and that table's slots in order.
pub fn options(name: &str) -> Option<(u8, &'static [Field])> {
    Some(match name {
        "CONV_2D" => (1, &[PADDING, STRIDE_W, STRIDE_H, ACTIVATION, DILATION_W, DILATION_H]),
        "DEPTHWISE_CONV_2D" => (
            2,
            &[PADDING, STRIDE_W, STRIDE_H, Int("multiplier"), ACTIVATION, DILATION_W, DILATION_H],
        ),
        "AVERAGE_POOL_2D" | "MAX_POOL_2D" => {
            (5, &[PADDING, STRIDE_W, STRIDE_H, IntAt("kernel", 1), IntAt("kernel", 0), ACTIVATION])
        }
        "FULLY_CONNECTED" => (8, &[ACTIVATION]),
        "SOFTMAX" => (9, &[Float("beta")]),
        "CONCATENATION" => (10, &[Int("axis")]),
        "ADD" => (11, &[ACTIVATION, ANY_SCALE]),
        "RESIZE_BILINEAR" => {
            (15, &[Unused, Unused, Flag("align_corners"), Flag("half_pixel_centers")])
        }
        "MUL" => (21, &[ACTIVATION]),
        "GATHER" => (23, &[Int("axis")]),
        "MEAN" | "REDUCE_MAX" | "REDUCE_PROD" | "SUM" => (27, &[Flag("keep_dims")]),
        "SUB" => (28, &[ACTIVATION, ANY_SCALE]),
        "DIV" => (29, &[ACTIVATION]),
        "STRIDED_SLICE" => (32, &[]),
        "SPLIT" => (35, &[Int("num_splits")]),
        "ARG_MAX" => (40, &[Byte(INT64)]),
        "ARG_MIN" => (57, &[Byte(INT64)]),
        "LEAKY_RELU" => (75, &[Float("alpha")]),
        "DEPTH_TO_SPACE" => (94, &[Int("block_size")]),
        "BATCH_MATMUL" => (101, &[Flag("adjoint_lhs"), Flag("adjoint_rhs")]),
        "GELU" => (116, &[Flag("approximate")]),
        _ => return None,
    })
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
