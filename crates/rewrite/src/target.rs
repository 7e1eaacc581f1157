//! What a result may contain.

use graphlathe_ir::dialect::{MICROSOFT, NEWEST_OPSET};
use graphlathe_ir::{DType, Graph, Node, NodeId, Op, ValueId};

/// What a runtime or a format takes and prefers. It is plain data that no pass changes: rules ask a
/// [`Legality`](crate::Legality), which adds the opset that a run has reached.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// The opset of the result. By default it is the model's own, raised only where that pays.
    pub opset: Option<i64>,
    /// Without `opset`: a lower opset is raised to this one.
    pub min_opset: i64,
    /// Without `opset`: how far the opset may be raised.
    pub max_opset: i64,
    /// Operators that are worth a higher opset.
    pub preferred: Vec<Op>,
    /// Operators that rules may make although the target lacks them, since they decompose well.
    pub decomposed: Vec<Op>,
    /// Standard operators that the target lacks.
    pub missing: Vec<Gap>,
    /// Whether what it lacks still runs, slowly, so that a node without a decomposition may stay.
    pub has_fallback: bool,
    /// What becomes of com.microsoft operators.
    pub contrib: Contrib,
    /// The sizes of heads for which attention is faster without a mask, or in a fused form.
    pub flash_head_sizes: Vec<i64>,
    /// Element types that it has for no operator.
    pub missing_types: Vec<DType>,
    /// Operators that only some editions of the runtime have. They stay, with a note.
    pub optional: Vec<Op>,
    /// How it computes in the half types.
    pub arithmetic: Arithmetic,
    /// The quantized forms that it has fast kernels for.
    pub quantization: QuantizedKernels,
    /// The sizes that it takes.
    pub limits: Limits,
    /// What else it asks of a model.
    pub restrictions: Vec<Restriction>,
}

/// How a target computes. By default it rounds each result of an operator, and nothing inside one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arithmetic {
    /// The operators that keep their sums in fp16. An attention among them also stores its scores
    /// in the half type of its operands.
    pub low_sums: Vec<LowSum>,
    /// Other operators whose fp16 kernels overflow inside, or lose more than the last digit.
    pub inexact_in_fp16: Vec<Op>,
    /// The longest axis of an image that ConvTranspose gets right in fp16, if its kernel holds
    /// coordinates in that type.
    pub fp16_coordinates: Option<i64>,
    /// Whether it computes no faster in a half type, so that only weights are worth converting.
    pub only_stores_halves: bool,
    /// Whether it computes fp64 in fp32.
    pub narrows_fp64: bool,
}

/// An operator that rounds a sum to fp16 as it goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LowSum {
    /// The operator.
    pub op: Op,
    /// How many terms it adds for each rounding: 1 for a plain loop, and more for a kernel that
    /// keeps several partial sums or adds whole blocks.
    pub terms_per_rounding: i64,
}

impl Arithmetic {
    /// See [`LowSum`]; `None` if `op` sums in fp32.
    pub fn terms_per_rounding(&self, op: Op) -> Option<i64> {
        self.low_sums.iter().find(|sum| sum.op == op).map(|sum| sum.terms_per_rounding)
    }

    /// Whether the node's coordinates may pass [`Arithmetic::fp16_coordinates`].
    pub fn may_lose_coordinates(&self, graph: &Graph, node: NodeId) -> bool {
        let Some(limit) = self.fp16_coordinates else { return false };
        let is_short = |image: ValueId| {
            let Some(shape) = graph[image].ty.shape() else { return false };
            shape.iter().skip(2).all(|size| size.bounds().1 <= limit)
        };
        let mut values = graph[node].operands().chain(graph[node].results());
        graph[node].kind() == Op::ConvTranspose && !values.all(is_short)
    }
}

/// The quantized forms of a target. By default they are standard QuantizeLinear and
/// DequantizeLinear nodes, around operators that a runtime then computes in integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuantizedKernels {
    /// How it multiplies quantized activations.
    pub activations: QuantizedActivations,
    /// Whether it has the com.microsoft operators for weights in blocks, and computes a Cast of a
    /// weight once, as it loads the model.
    pub has_ort_weights: bool,
    /// How many 4-bit weights share a scale.
    pub block_size: usize,
    /// Whether it has fp8.
    pub has_fp8: bool,
    /// Whether it may be an x86 CPU without VNNI, which adds pairs of products in 16 bits.
    pub may_saturate: bool,
    /// Whether what is not quantized should be fp16.
    pub rest_in_fp16: bool,
}

/// How a target multiplies quantized activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuantizedActivations {
    /// No faster than floats, so only weights are quantized.
    Never,
    /// With fixed scales. A convolution's result is quantized too.
    Fixed,
    /// With fixed scales, which only the operands of a layer need.
    FixedOperands,
    /// Products with scales from run time, by com.microsoft operators. Convolutions as for
    /// [`Fixed`](QuantizedActivations::Fixed), behind a test of the inputs' level.
    Dynamic,
}

impl Default for QuantizedKernels {
    fn default() -> QuantizedKernels {
        QuantizedKernels {
            activations: QuantizedActivations::Fixed,
            has_ort_weights: false,
            block_size: 32,
            has_fp8: true,
            may_saturate: true,
            rest_in_fp16: false,
        }
    }
}

/// The sizes that a target takes. By default there are no limits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    /// The largest batch of a fused attention or rotary embedding, which then takes no empty one.
    pub fused_batch: Option<i64>,
    /// The heads in an attention's cache must have a multiple of this size.
    pub cached_head_multiple: Option<i64>,
    /// The most bytes of one tensor.
    pub buffer_bytes: Option<usize>,
    /// The most axes of one tensor.
    pub rank: Option<usize>,
    /// The most elements that a TopK may pick.
    pub top_k: Option<i64>,
}

/// Something that a target asks of a model, beyond its operators, types and sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Restriction {
    /// Attention is in a half type, with heads of one size that is a multiple of 8 from 16 to 256,
    /// and with at most a mask or causality. Empty operands are no problem.
    PlainAttention,
    /// Quantized numbers are signed, and have a positive scale and a zero point of 0.
    SymmetricQuantization,
    /// Bytes are quantized numbers, or else unsigned inputs and outputs of the model.
    NoByteArithmetic,
    /// Axes and the like are constant, ranks follow from them, and no size comes from a float input.
    ConstantArguments,
    /// Softmax, ArgMax and their like take no vector, nor a reduction a scalar.
    EnoughAxes,
    /// No operator has this option.
    Without(RareOption),
    /// The branches of an If give equal ranks, and a Loop that stacks results counts its trips.
    RegularControlFlow,
    /// Axes of one name have one size.
    TrueDimensionNames,
    /// No matrix product falls back to the CPU.
    ProductsOnDevice,
    /// A convolution over three axes has one group. No other has 6, 9, 15 or such a number of
    /// channels, or looks like a product of matrices but for padding at its end.
    PlainConvolutions,
    /// Norms and ReduceLogSumExp get inputs around 0, since their kernels do not shift them there.
    ShiftedStatistics,
    /// The runtime must not fuse a sum into a layer norm in fp32, where its kernel is slow or inexact.
    SeparateLayerNorms,
}

/// An option of operators that few models use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RareOption {
    /// The mean and the deviation as results of LayerNormalization.
    NormStatistics,
    /// BatchNormalization in training mode.
    BatchStatistics,
    /// Dropout in training mode.
    ActiveDropout,
    /// The indices as a result of MaxPool.
    PoolIndices,
    /// Pools with dilations, and LpPool with another power than 1 or 2.
    PoolShapes,
    /// A scatter that combines elements.
    ScatterReduction,
    /// Resize with antialiasing.
    Antialiasing,
    /// Resize that crops, is symmetric, keeps the aspect ratio or interpolates along the first axes,
    /// and GridSample over three axes.
    SamplingModes,
    /// Pad that wraps around, and also removes elements.
    CroppingWrap,
    /// STFT of a complex signal.
    ComplexSignal,
    /// EyeLike of a shape that is not fixed.
    DynamicEye,
    /// Recurrent layers that are batch-first or coupled, or whose directions differ in activations.
    RecurrentVariants,
    /// Recurrent layers with activations other than Sigmoid, Tanh and Relu, or that clip peepholes.
    GateVariants,
    /// Recurrent layers in a half type that are given the length of each sequence.
    HalfLengths,
    /// LSTM and RNN that are given those lengths, and read the result of a Cast.
    CastWithLengths,
    /// Gemm whose bias has no axes.
    ScalarBias,
    /// LRN over more than 15 channels.
    WideWindow,
}

/// An operator that a target lacks, in one version or in all, for one element type or for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    /// A standard operator.
    pub op: Op,
    /// The first opset of the version that is lacking; `None` for all versions.
    pub version: Option<i64>,
    /// `None` for all element types.
    pub dtype: Option<DType>,
}

/// What a target does with com.microsoft operators.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contrib {
    /// It has none, so they are decomposed, or else refused.
    None,
    /// They are decomposed, or else stay.
    Avoids,
    /// It has all but these, which are decomposed or else missing.
    Lacks(Vec<Op>),
    /// They stay, and these ones are made where they can be.
    Prefers(Vec<Op>),
}

/// All of ONNX, with any com.microsoft operators left as they are.
impl Default for Target {
    fn default() -> Target {
        Target {
            opset: None,
            min_opset: 0,
            max_opset: NEWEST_OPSET,
            preferred: vec![Op::LayerNormalization],
            decomposed: Vec::new(),
            missing: Vec::new(),
            has_fallback: false,
            contrib: Contrib::Prefers(Vec::new()),
            flash_head_sizes: Vec::new(),
            missing_types: Vec::new(),
            optional: Vec::new(),
            arithmetic: Arithmetic::default(),
            quantization: QuantizedKernels::default(),
            limits: Limits::default(),
            restrictions: Vec::new(),
        }
    }
}

impl Target {
    /// The same target at exactly `opset`.
    pub fn at_opset(self, opset: i64) -> Target {
        Target { opset: Some(opset), ..self }
    }

    /// Whether it has fast forms of its own, to which standard operators are worth lowering.
    pub fn has_own_forms(&self) -> bool {
        let prefers_contrib = matches!(&self.contrib, Contrib::Prefers(ops) if !ops.is_empty());
        prefers_contrib
            || !self.flash_head_sizes.is_empty()
            || self.has(Restriction::SeparateLayerNorms)
    }

    /// Whether it asks this of a model.
    pub fn has(&self, restriction: Restriction) -> bool {
        self.restrictions.contains(&restriction)
    }

    /// Whether it asks more of a model than which operators it holds.
    pub fn is_restricted(&self) -> bool {
        !self.restrictions.is_empty() || self.limits != Limits::default()
    }

    /// Whether it asks for the com.microsoft operator `op`.
    pub fn prefers_contrib(&self, op: Op) -> bool {
        matches!(&self.contrib, Contrib::Prefers(ops) if ops.contains(&op))
    }

    /// Whether `op`, which is one of ONNX Runtime's own, is to be decomposed.
    pub fn decomposes_contrib(&self, op: Op) -> bool {
        match &self.contrib {
            Contrib::None | Contrib::Avoids => true,
            Contrib::Lacks(ops) => ops.contains(&op),
            Contrib::Prefers(_) => false,
        }
    }

    /// Whether `node` is of com.microsoft, and the result may have no such operators.
    pub fn rejects_contrib(&self, node: &Node) -> bool {
        self.contrib == Contrib::None && node.op.domain() == MICROSOFT
    }
}
