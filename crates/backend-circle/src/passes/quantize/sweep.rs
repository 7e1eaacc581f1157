//! The state of the forward sweep, and the conversions between types that it shares among nodes.

use std::ops::Deref;
use std::sync::Arc;

use graphlathe_ir::{
    Attribute, DType, Graph, NodeBuilder, NodeId, Origin, Place, Tensor, Type, ValueId, name,
};
use graphlathe_quantize::Parameters;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::opcode::Opcode;
use crate::passes::emit::int32s;
use crate::passes::matchers::sizes;

/// The name under which the sweep's work is counted.
pub const RULE: &str = "fold-quantization";

/// A quantized constant.
#[derive(Clone)]
pub struct Weight {
    pub data: Tensor,
    pub parameters: Parameters,
}

/// Reads like the graph. Inference cannot know how a result is quantized, so each value is made with
/// its type first, and then defined.
pub struct Sweep<'a> {
    builder: NodeBuilder<'a>,
    /// The node whose work the new nodes take over.
    pub origin: NodeId,
    /// For a stored value and another type: a value that holds the same real numbers in that type.
    twins: FxHashMap<(ValueId, DType), ValueId>,
    /// What each real value stands for that is a weight with a scale for each channel.
    pub per_channel_weights: FxHashMap<ValueId, Weight>,
}

impl Deref for Sweep<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.builder
    }
}

impl<'a> Sweep<'a> {
    pub fn new(graph: &'a mut Graph, node: NodeId) -> Sweep<'a> {
        Sweep {
            builder: NodeBuilder::new(graph, Place::Before(node)),
            origin: node,
            twins: FxHashMap::default(),
            per_channel_weights: FxHashMap::default(),
        }
    }

    /// From here on, new nodes stand before `node` and take over its work.
    pub fn move_to(&mut self, node: NodeId) {
        self.builder.move_to(Place::Before(node));
        self.origin = node;
    }

    pub fn graph_mut(&mut self) -> &mut Graph {
        self.builder.graph_mut()
    }

    /// The stored value that a real one is dequantized from.
    pub fn stored(&self, real: ValueId) -> Option<ValueId> {
        self[Opcode::DEQUANTIZE.producing(self, real)?].input(0)
    }

    /// The quantized weight that a real value stands for.
    pub fn weight(&self, real: ValueId) -> Option<Weight> {
        if let Some(weight) = self.per_channel_weights.get(&real) {
            return Some(weight.clone());
        }
        let stored = self.stored(real)?;
        Some(Weight {
            data: self.constant(stored)?,
            parameters: Parameters::of_value(self, stored)?,
        })
    }

    /// What `stored` was converted from, if it is only a copy of that in the same or another type.
    pub fn original(&self, stored: ValueId) -> ValueId {
        if let Some(node) = self.producer(stored)
            && let Some(source) = self[node].input(0)
            && let Some(dtype) = self[source].ty.dtype()
            && self.twins.get(&(stored, dtype)) == Some(&source)
        {
            return source;
        }
        stored
    }

    pub fn set_parameters(&mut self, value: ValueId, parameters: &Parameters) {
        self.graph_mut()[value].ty = parameters.typed(&self[value].ty);
    }

    /// A value that nothing defines yet, named after `like`.
    pub fn new_value(&mut self, like: ValueId, ty: Type) -> ValueId {
        let name = name!("{}/{}", self[like].name, ty.dtype().map_or("", DType::name));
        self.graph_mut().add_value(Graph::MAIN, name, ty)
    }

    /// Like [`Sweep::new_value`], in the shape of `like`.
    pub fn quantized_value(&mut self, like: ValueId, parameters: &Parameters) -> ValueId {
        self.new_value(like, parameters.typed(&self[like].ty))
    }

    /// A constant that is named after `like`.
    pub fn new_constant(&mut self, like: ValueId, data: Tensor) -> ValueId {
        let value = self.new_value(like, data.ty());
        self.graph_mut().set_weight(value, data.into());
        value
    }

    /// Like [`Sweep::new_constant`], for stored data.
    pub fn quantized_constant(
        &mut self,
        like: ValueId,
        data: Tensor,
        parameters: &Parameters,
    ) -> ValueId {
        let value = self.new_constant(like, data);
        self.set_parameters(value, parameters);
        value
    }

    /// Like [`NodeBuilder::define`], and records the node's origin.
    pub fn define(
        &mut self,
        opcode: Opcode,
        operands: &[ValueId],
        attributes: Vec<Attribute>,
        results: &[ValueId],
    ) {
        let origin = Origin::merge(RULE, [self.builder.origin(self.origin)]);
        let inputs = operands.iter().copied().map(Some).collect_vec();
        let node = self.builder.define(opcode, &inputs, attributes, results);
        self.graph_mut()[node].origin = Some(Arc::new(origin));
    }

    /// Defines `result` as the bytes of `x`, in the shape and with the parameters that it has.
    pub fn copy(&mut self, x: ValueId, result: ValueId) -> Option<()> {
        let shape = self.new_constant(result, int32s(&sizes(self, result).ok()?));
        self.define(Opcode::RESHAPE, &[x, shape], Vec::new(), &[result]);
        Some(())
    }

    fn quantize(&mut self, x: ValueId, result: ValueId) {
        self.define(Opcode::QUANTIZE, &[x], Vec::new(), &[result]);
    }

    /// The numbers of a stored value in `dtype`, which must be at least as wide.
    pub fn in_type(&mut self, x: ValueId, dtype: DType) -> Option<ValueId> {
        let own = Parameters::of_value(self, x)?;
        if own.dtype == dtype {
            return Some(x);
        }
        if let Some(&twin) = self.twins.get(&(x, dtype)) {
            return Some(twin);
        }
        let twin = match self.constant(x) {
            Some(data) => {
                self.quantized_constant(x, own.convert(&data, dtype)?, &own.in_type(dtype))
            }
            None => {
                let twin = self.quantized_value(x, &own.in_type(dtype));
                self.quantize(x, twin);
                twin
            }
        };
        self.twins.insert((x, dtype), twin);
        self.twins.insert((twin, own.dtype), x);
        Some(twin)
    }

    /// Defines `result`, whose type says how it is quantized, from a stored or real `x`.
    pub fn requantize(&mut self, x: ValueId, result: ValueId) -> Option<()> {
        let wanted = Parameters::of_value(self, result)?;
        if Parameters::of_value(self, x).is_some_and(|own| own.same_grid(&wanted)) {
            return self.define_twin(x, result);
        }
        // onert only goes from floats to u8, and from each type of 8 bits to the other.
        let reachable = match (self[x].ty.dtype()?, wanted.dtype) {
            (_, DType::I16) => DType::I16,
            (DType::F32 | DType::I8, _) => DType::U8,
            _ => DType::I8,
        };
        if reachable == wanted.dtype {
            self.quantize(x, result);
            return Some(());
        }
        let rounded = self.quantized_value(result, &wanted.in_type(reachable));
        self.quantize(x, rounded);
        self.define_twin(rounded, result)
    }

    /// Defines `result` from `source`, which holds the same real numbers already.
    fn define_twin(&mut self, source: ValueId, result: ValueId) -> Option<()> {
        let dtype = self[source].ty.dtype()?;
        if self[result].ty.dtype() == Some(dtype) {
            self.copy(source, result)?;
        } else {
            self.quantize(source, result);
        }
        self.twins.insert((result, dtype), source);
        Some(())
    }
}
