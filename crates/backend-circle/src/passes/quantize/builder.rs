//! Adds the nodes that change how a tensor is stored.

use std::sync::Arc;

use graphlathe_ir::{Attribute, DType, Graph, NodeId, Origin, Place, Tensor, Type, ValueId, name};
use rustc_hash::FxHashMap;

use super::{Parameters, RULE};
use crate::passes::dialect::{self, made_by};
use crate::passes::emit::{int32s, sizes};

pub struct Builder<'a> {
    pub graph: &'a mut Graph,
    /// The node whose work is being redone.
    pub anchor: NodeId,
    /// Where the sweep is, and so where new nodes go.
    pub place: Place,
    /// The same numbers as a value holds, in another type.
    twins: FxHashMap<(ValueId, DType), ValueId>,
    /// The data and parameters of each float value that is a weight with a scale for each channel.
    pub by_channel: FxHashMap<ValueId, (Tensor, Parameters)>,
}

impl<'a> Builder<'a> {
    pub fn new(graph: &'a mut Graph, anchor: NodeId) -> Builder<'a> {
        let (twins, by_channel) = Default::default();
        Builder { graph, anchor, place: Place::Before(anchor), twins, by_channel }
    }

    /// The quantized tensor that a float value is dequantized from.
    pub fn stored(&self, real: ValueId) -> Option<ValueId> {
        self.graph[made_by(self.graph, real, "DEQUANTIZE")?].input(0)
    }

    /// The data and parameters of the quantized weight that a float value stands for.
    pub fn weight(&self, real: ValueId) -> Option<(Tensor, Parameters)> {
        let per_tensor = |x| Some((self.graph.constant(x)?, Parameters::on(self.graph, x)?));
        self.by_channel.get(&real).cloned().or_else(|| per_tensor(self.stored(real)?))
    }

    /// A value that nothing defines yet, named after `like`.
    pub fn value(&mut self, like: ValueId, ty: Type) -> ValueId {
        let name = name!("{}/{}", self.graph[like].name, ty.dtype().map_or("", DType::name));
        self.graph.add_value(Graph::MAIN, name, ty)
    }

    /// The same, in the shape of `like`.
    pub fn quantized(&mut self, like: ValueId, parameters: &Parameters) -> ValueId {
        self.value(like, parameters.typed(&self.graph[like].ty))
    }

    pub fn constant(
        &mut self,
        like: ValueId,
        data: Tensor,
        parameters: Option<&Parameters>,
    ) -> ValueId {
        let value = self.value(like, data.ty());
        self.graph.set_weight(value, data.into());
        if let Some(parameters) = parameters {
            self.graph[value].ty = parameters.typed(&self.graph[value].ty);
        }
        value
    }

    /// Adds a node that defines `results`, and gives the first of them.
    pub fn emit(
        &mut self,
        op: &str,
        operands: &[ValueId],
        attributes: Vec<Attribute>,
        results: &[ValueId],
    ) -> ValueId {
        let origin = Origin::merge(RULE, [self.graph.origin(self.anchor)]);
        let [operands, outputs] =
            [operands, results].map(|values| values.iter().copied().map(Some));
        let node = self.graph.add_node(self.place, dialect::op(op), operands, attributes, outputs);
        self.graph[node].origin = Some(Arc::new(origin));
        results[0]
    }

    /// Defines `result` as the bytes of `x`, in the shape and with the parameters that it has.
    pub fn copy(&mut self, x: ValueId, result: ValueId) -> Option<ValueId> {
        let shape = self.constant(result, int32s(&sizes(self.graph, result).ok()?), None);
        Some(self.emit("RESHAPE", &[x, shape], Vec::new(), &[result]))
    }

    /// The numbers of a quantized value in `dtype`, which must be at least as wide.
    pub fn in_type(&mut self, x: ValueId, dtype: DType) -> Option<ValueId> {
        let own = Parameters::on(self.graph, x)?;
        if own.dtype == dtype {
            return Some(x);
        }
        if let Some(&twin) = self.twins.get(&(x, dtype)) {
            return Some(twin);
        }
        let twin = match self.graph.constant(x) {
            Some(data) => self.constant(x, own.convert(&data, dtype)?, Some(&own.in_type(dtype))),
            None => {
                let twin = self.quantized(x, &own.in_type(dtype));
                self.emit("QUANTIZE", &[x], Vec::new(), &[twin])
            }
        };
        self.twins.extend([((x, dtype), twin), ((twin, own.dtype), x)]);
        Some(twin)
    }

    /// Defines `result`, whose type says how it is quantized, from a quantized or float `x`.
    pub fn requantize(&mut self, x: ValueId, result: ValueId) -> Option<()> {
        let (own, wanted) = (Parameters::on(self.graph, x), Parameters::on(self.graph, result)?);
        let mut source = x;
        if own.as_ref().is_none_or(|own| !own.same_grid(&wanted)) {
            // onert only goes from floats to u8, and from each type of 8 bits to the other.
            let dtype = match (self.graph[x].ty.dtype()?, wanted.dtype) {
                (_, DType::I16) => DType::I16,
                (DType::F32 | DType::I8, _) => DType::U8,
                _ => DType::I8,
            };
            if dtype == wanted.dtype {
                self.emit("QUANTIZE", &[x], Vec::new(), &[result]);
                return Some(());
            }
            source = self.quantized(result, &wanted.in_type(dtype));
            self.emit("QUANTIZE", &[x], Vec::new(), &[source]);
        }
        let dtype = self.graph[source].ty.dtype()?;
        if dtype == wanted.dtype {
            self.copy(source, result)?;
        } else {
            self.emit("QUANTIZE", &[source], Vec::new(), &[result]);
        }
        self.twins.insert((result, dtype), source);
        Some(())
    }

    /// What `stored` was converted from, if it is only a copy of that in the same or another type.
    pub fn original(&self, stored: ValueId) -> ValueId {
        let source = self.graph.producer(stored).and_then(|node| self.graph[node].input(0));
        let is_twin = |&source: &ValueId| {
            let dtype = self.graph[source].ty.dtype();
            dtype.and_then(|dtype| self.twins.get(&(stored, dtype))) == Some(&source)
        };
        source.filter(is_twin).unwrap_or(stored)
    }
}
