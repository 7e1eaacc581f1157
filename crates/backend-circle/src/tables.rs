//! The tables of the flatbuffer. A field is named by its slot in Circle's schema.

use flatbuffers::{FlatBufferBuilder, Push, TableFinishedWIPOffset, WIPOffset};
use graphlathe_ir::{
    Graph, Names, Node, NodeId, Port, Quantization, Source, Tensor, Type, ValueId, ValueTable,
};
use itertools::Itertools;

use crate::builtins::{self, Field};
use crate::error::Error;
use crate::opcode::Opcode;

/// What runtimes expect in `Model.version`.
const SCHEMA_VERSION: u32 = 3;
/// Stands for every larger opcode in the old field of one byte.
const LARGE_OPCODE: i32 = 127;
/// The signature that runtimes call if none is named.
const SIGNATURE: &str = "serving_default";

/// The index that stands for an optional input or result that is left out.
const NO_TENSOR: i32 = -1;

type Table = WIPOffset<TableFinishedWIPOffset>;

/// A finished flatbuffer, and the weights that it refers to.
pub struct Flatbuffer {
    pub bytes: Vec<u8>,
    pub buffers: Vec<Buffer>,
}

/// A weight that the flatbuffer refers to, by a field that is still to be filled in.
pub struct Buffer {
    pub tensor: Tensor,
    /// Where that field lies.
    pub field: usize,
    /// Whether it is `Buffer.data`, and not `Buffer.offset`.
    pub is_vector: bool,
}

/// The value of one field.
#[derive(Clone, Copy)]
enum Slot {
    Absent,
    Byte(u8),
    Int(i32),
    Float(f32),
    Offset(u32),
}

impl<T> From<WIPOffset<T>> for Slot {
    fn from(offset: WIPOffset<T>) -> Slot {
        Slot::Offset(offset.value())
    }
}

struct Writer<'a> {
    graph: &'a Graph,
    names: Names,
    builder: FlatBufferBuilder<'a>,
    /// For each value, the index of its tensor.
    indices: ValueTable<i32>,
    buffer_tables: Vec<Table>,
    buffers: Vec<Buffer>,
    vector_limit: usize,
}

/// The flatbuffer of a graph, and its weights. Those of up to `vector_limit` bytes are vectors.
pub fn build(graph: &Graph, vector_limit: usize) -> Result<Flatbuffer, Error> {
    let mut writer = Writer {
        graph,
        names: Names::unique(graph),
        builder: FlatBufferBuilder::new(),
        indices: ValueTable::filled(NO_TENSOR),
        buffer_tables: Vec::new(),
        buffers: Vec::new(),
        vector_limit,
    };
    let model = writer.model()?;
    writer.builder.finish(model, Some("CIR0"));
    let bytes = writer.builder.finished_data().to_vec();
    // The builder counts positions from the end.
    for buffer in &mut writer.buffers {
        buffer.field = bytes.len() - buffer.field;
    }
    Ok(Flatbuffer { bytes, buffers: writer.buffers })
}

fn slot(index: usize) -> flatbuffers::VOffsetT {
    flatbuffers::field_index_to_field_offset(index as flatbuffers::VOffsetT)
}

impl Writer<'_> {
    fn table(&mut self, slots: &[Slot]) -> Table {
        let start = self.builder.start_table();
        for (index, &value) in slots.iter().enumerate() {
            match value {
                Slot::Absent => {}
                Slot::Byte(x) => self.builder.push_slot_always(slot(index), x),
                Slot::Int(x) => self.builder.push_slot_always(slot(index), x),
                Slot::Float(x) => self.builder.push_slot_always(slot(index), x),
                Slot::Offset(x) => self.builder.push_slot_always(slot(index), Table::new(x)),
            }
        }
        self.builder.end_table(start)
    }

    fn vector<T: Push + 'static>(&mut self, items: &[T]) -> Slot {
        Slot::Offset(self.builder.create_vector(items).value())
    }

    fn string(&mut self, text: &str) -> Slot {
        self.builder.create_string(text).into()
    }

    fn model(&mut self) -> Result<Table, Error> {
        let graph = self.graph;
        // Buffer 0 is the empty one, of every tensor that is not a weight.
        let empty = self.table(&[]);
        self.buffer_tables.push(empty);
        let opcodes = graph.nodes(Graph::MAIN).filter_map(|node| Opcode::of(&graph[node]));
        let opcodes = opcodes.unique().collect_vec();
        let subgraph = self.subgraph(&opcodes)?;
        let codes = opcodes.iter().map(|&opcode| self.operator_code(opcode)).collect_vec();
        let buffers = std::mem::take(&mut self.buffer_tables);
        let signature = self.signature();
        let slots = [
            Slot::Int(SCHEMA_VERSION as i32),
            self.vector(&codes),
            self.vector(&[subgraph]),
            self.string(concat!("graphlathe ", env!("CARGO_PKG_VERSION"))),
            self.vector(&buffers),
            Slot::Absent,
            Slot::Absent,
            self.vector(&[signature]),
        ];
        Ok(self.table(&slots))
    }

    fn subgraph(&mut self, opcodes: &[Opcode]) -> Result<Table, Error> {
        let graph = self.graph;
        let used = graph
            .nodes(Graph::MAIN)
            .flat_map(|node| graph[node].operands().chain(graph[node].results()));
        let inputs = graph.inputs().iter();
        let outputs = graph.outputs().iter();
        let values = inputs.map(Port::value).chain(used).chain(outputs.map(Port::value));
        let mut tensors = Vec::new();
        for value in values.unique() {
            self.indices[value] = tensors.len() as i32;
            tensors.push(self.tensor(value)?);
        }
        let operators = graph.nodes(Graph::MAIN).map(|node| self.operator(node, opcodes));
        let operators: Vec<_> = operators.try_collect()?;
        let slots = [
            self.vector(&tensors),
            self.tensor_indices(graph.inputs().iter().map(|port| Some(port.value()))),
            self.tensor_indices(graph.outputs().iter().map(|port| Some(port.value()))),
            self.vector(&operators),
            self.string("main"),
        ];
        Ok(self.table(&slots))
    }

    fn tensor_indices(&mut self, values: impl Iterator<Item = Option<ValueId>>) -> Slot {
        let indices = values.map(|value| value.map_or(NO_TENSOR, |value| self.indices[value]));
        self.vector(&indices.collect_vec())
    }

    fn tensor(&mut self, value: ValueId) -> Result<Table, Error> {
        let ty = &self.graph[value].ty;
        let name = self.names[value].clone();
        let unwritable =
            || Error { subject: format!("the value {name:?}"), reason: format!("it is {ty}") };
        let shape = shape_in_i32(ty).ok_or_else(unwritable)?;
        let code = ty.dtype().and_then(builtins::tensor_type).ok_or_else(unwritable)?;
        let weight = self.graph.constant(value);
        let is_sparse = weight.is_none() && self.graph[value].source() == Source::Constant;
        if is_sparse {
            return Err(unwritable());
        }
        let quantization = ty.as_tensor().and_then(|tensor| tensor.quantization.as_deref());
        let slots = [
            self.vector(&shape),
            Slot::Byte(code),
            Slot::Int(weight.map_or(0, |weight| self.buffer(weight))),
            self.string(&name),
            quantization.map_or(Slot::Absent, |parameters| self.quantization(parameters).into()),
            Slot::Absent,
            Slot::Absent,
            Slot::Absent,
            // `has_rank`: an empty shape is that of a scalar, not an unknown one.
            Slot::Byte(1),
        ];
        Ok(self.table(&slots))
    }

    fn quantization(&mut self, parameters: &Quantization) -> Table {
        let slots = [
            Slot::Absent,
            Slot::Absent,
            self.vector(&parameters.scales),
            self.vector(&parameters.zero_points),
            Slot::Absent,
            Slot::Absent,
            Slot::Int(parameters.axis.unwrap_or(0) as i32),
        ];
        self.table(&slots)
    }

    /// Adds a buffer, and gives its index.
    fn buffer(&mut self, tensor: Tensor) -> i32 {
        let is_vector = tensor.byte_len() <= self.vector_limit;
        let start = self.builder.start_table();
        // The slots are `data`, `offset` and `size`. The one that is pushed last is filled in later.
        if is_vector {
            self.builder.push_slot_always(slot(0), 0u32);
        } else {
            self.builder.push_slot_always(slot(2), tensor.byte_len() as u64);
            self.builder.push_slot_always(slot(1), 0u64);
        }
        let field = self.builder.unfinished_data().len();
        self.buffers.push(Buffer { tensor, field, is_vector });
        self.buffer_tables.push(self.builder.end_table(start));
        self.buffers.len() as i32
    }

    fn operator(&mut self, id: NodeId, opcodes: &[Opcode]) -> Result<Table, Error> {
        let graph = self.graph;
        let node = &graph[id];
        let error = |reason: &str| Error { subject: graph.describe(id), reason: reason.into() };
        let opcode = Opcode::of(node);
        let Some(index) = opcodes.iter().position(|&listed| Some(listed) == opcode) else {
            return Err(error("it is not one of Circle's operators"));
        };
        let mut slots = vec![
            Slot::Int(index as i32),
            self.tensor_indices(node.inputs().iter().copied()),
            self.tensor_indices(node.outputs().iter().copied()),
        ];
        if let Some(table) = builtins::options(opcodes[index]) {
            let options: Option<Vec<_>> =
                table.fields.iter().map(|&field| option(node, field)).collect();
            let options =
                options.ok_or_else(|| error("an attribute is missing or out of range"))?;
            slots.extend([Slot::Byte(table.tag), self.table(&options).into()]);
        }
        Ok(self.table(&slots))
    }

    fn operator_code(&mut self, opcode: Opcode) -> Table {
        let code = opcode as i32;
        let old_code = Slot::Byte(code.min(LARGE_OPCODE) as u8);
        self.table(&[old_code, Slot::Absent, Slot::Int(builtins::version(opcode)), Slot::Int(code)])
    }

    /// Lets a caller give inputs and take outputs by their names.
    fn signature(&mut self) -> Table {
        let inputs = self.named_tensors(self.graph.inputs());
        let outputs = self.named_tensors(self.graph.outputs());
        let key = self.string(SIGNATURE);
        self.table(&[inputs, outputs, key])
    }

    /// The name and the index of the tensor of each port.
    fn named_tensors(&mut self, ports: &[Port]) -> Slot {
        let mut entries = Vec::new();
        for value in ports.iter().map(Port::value).unique() {
            let name = self.names[value].clone();
            let slots = [self.string(&name), Slot::Int(self.indices[value])];
            entries.push(self.table(&slots));
        }
        self.vector(&entries)
    }
}

fn shape_in_i32(ty: &Type) -> Option<Vec<i32>> {
    ty.fixed_shape()?.into_iter().map(|size| size.try_into().ok()).collect()
}

/// `None` if the attribute is missing or does not fit the field.
fn option(node: &Node, field: Field) -> Option<Slot> {
    Some(match field {
        Field::Int(name) => Slot::Int(node.int(name)?.try_into().ok()?),
        Field::IntAt(name, index) => Slot::Int((*node.ints(name)?.get(index)?).try_into().ok()?),
        Field::Flag(name) => Slot::Byte((node.int(name)? != 0).into()),
        Field::Float(name) => Slot::Float(node.float(name)?),
        Field::Choice(name, choices) => {
            let chosen = node.string(name)?;
            Slot::Byte(choices.iter().position(|choice| *choice == chosen)? as u8)
        }
        Field::Byte(byte) => Slot::Byte(byte),
        Field::Unused => Slot::Absent,
    })
}
