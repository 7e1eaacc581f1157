//! Prints models.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;

use super::header::{MAGIC, VERSION};
use crate::quoting::{Quoted, Word, is_word_char};
use crate::{
    AttrValue, Attribute, BlockId, DType, Graph, Model, Names, NodeId, Notes, Operator, Opsets,
    Origin, Port, Source, SparseTensor, Tensor, Type, ValueId, Weight,
};

/// Tensors with more elements are left out of an outline.
const OUTLINE_ELEMENTS: usize = 16;

/// How much of a model is printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// What the model computes, without large tensors, node names and notes.
    Outline,
    /// An outline with each node's name and origin.
    Origins,
    /// Everything, so that parsing gives the same model.
    Complete,
}

/// The model in the text form. Nothing is formatted until it is displayed.
pub fn print(model: &Model, detail: Detail) -> impl Display {
    Show(move |f: &mut Formatter<'_>| {
        let info = &model.info;
        write!(f, "{MAGIC} {VERSION}\nmodel {{ir_version = {}", info.ir_version)?;
        let texts = [
            ("producer_name", &info.producer_name),
            ("producer_version", &info.producer_version),
            ("domain", &info.domain),
        ];
        for (key, text) in texts.iter().filter(|(_, text)| !text.is_empty()) {
            write!(f, ", {key} = {}", Quoted(text))?;
        }
        if let Some(version) = info.version {
            write!(f, ", version = {version}")?;
        }
        f.write_str("}")?;
        let printer =
            |graph, opsets| Printer { graph, opsets, names: Names::scoped(graph), detail };
        let main = printer(&model.graph, &model.opsets);
        main.notes(f, Some(&info.notes))?;
        main.imports_and_graph(f)?;
        for function in &model.functions {
            let body = printer(&function.body, &function.opsets);
            let parameters = function.parameters.iter().map(|name| Word(name)).format(", ");
            write!(f, "\nfunction {} [{parameters}]", op_name(&function.op))?;
            body.attributes(f, &function.defaults, 0)?;
            body.imports_and_graph(f)?;
        }
        Ok(())
    })
}

/// Shows the text form's [outline](Detail::Outline).
impl Display for Model {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        print(self, Detail::Outline).fmt(f)
    }
}

struct Show<F>(F);

impl<F: Fn(&mut Formatter<'_>) -> fmt::Result> Display for Show<F> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0(f)
    }
}

fn op_name(op: &Operator) -> impl Display {
    Show(move |f: &mut Formatter<'_>| {
        if !op.domain().is_empty() {
            write!(f, "{}::", Word(op.domain()))?;
        }
        Word(op.name()).fmt(f)?;
        if op.overload().is_empty() { Ok(()) } else { write!(f, ":{}", Word(op.overload())) }
    })
}

fn separated<T>(
    f: &mut Formatter<'_>,
    (open, close): (&str, &str),
    items: impl IntoIterator<Item = T>,
    mut item: impl FnMut(&mut Formatter<'_>, T) -> fmt::Result,
) -> fmt::Result {
    f.write_str(open)?;
    for (index, value) in items.into_iter().enumerate() {
        f.write_str(if index == 0 { "" } else { ", " })?;
        item(f, value)?;
    }
    f.write_str(close)
}

struct Printer<'a> {
    graph: &'a Graph,
    opsets: &'a Opsets,
    names: Names,
    detail: Detail,
}

impl Printer<'_> {
    fn imports_and_graph(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (domain, version) in &self.opsets.0 {
            write!(f, "\nopset {} {version}", Word(domain))?;
        }
        f.write_str("\n")?;
        self.block(f, Graph::MAIN, 0)?;
        f.write_str("\n")
    }

    fn block(&self, f: &mut Formatter<'_>, block: BlockId, depth: usize) -> fmt::Result {
        let graph = self.graph;
        let line = |f: &mut Formatter<'_>, depth: usize| write!(f, "\n{:1$}", "", 2 * depth);
        write!(f, "graph {}", Word(&graph[block].name))?;
        separated(f, ("(", ")"), graph[block].inputs(), |f, port| {
            self.port(f, port)?;
            match &graph[port.value()].weight {
                Some(weight) => self.weight(f, weight),
                None => Ok(()),
            }
        })?;
        self.notes(f, Some(&graph[block].notes))?;
        f.write_str(" {")?;
        for (value, weight) in
            graph.weights(block).filter(|(v, _)| graph[*v].source() == Source::Constant)
        {
            line(f, depth + 1)?;
            f.write_str("const ")?;
            // The type is left out where the data repeats it.
            let ty = if graph[value].ty == weight.ty() { &Type::Unknown } else { &graph[value].ty };
            self.typed(f, value, ty, graph[value].notes.as_deref())?;
            self.weight(f, weight)?;
        }
        for node in graph.nodes(block) {
            line(f, depth + 1)?;
            self.node(f, node, depth + 1)?;
        }
        line(f, depth + 1)?;
        separated(f, ("return ", ""), graph[block].outputs(), |f, port| self.port(f, port))?;
        line(f, depth)?;
        f.write_str("}")
    }

    fn value(&self, f: &mut Formatter<'_>, value: ValueId) -> fmt::Result {
        // A value that nothing defines has only its label.
        let name =
            if self.names[value].is_empty() { &self.graph[value].name } else { &self.names[value] };
        if !name.is_empty() && !name.starts_with("//") && name.chars().all(is_word_char) {
            write!(f, "%{name}")
        } else {
            write!(f, "%{}", Quoted(name.as_bytes()))
        }
    }

    fn typed(
        &self,
        f: &mut Formatter<'_>,
        value: ValueId,
        ty: &Type,
        notes: Option<&Notes>,
    ) -> fmt::Result {
        self.value(f, value)?;
        if *ty != Type::Unknown {
            write!(f, ": {ty}")?;
        }
        self.notes(f, notes)
    }

    fn port(&self, f: &mut Formatter<'_>, port: &Port) -> fmt::Result {
        self.typed(f, port.value(), &port.declared, port.notes.as_deref())
    }

    fn weight(&self, f: &mut Formatter<'_>, weight: &Weight) -> fmt::Result {
        f.write_str(" = ")?;
        match weight {
            Weight::Dense(tensor) => self.tensor(f, tensor),
            Weight::Sparse(sparse) => f.write_str("sparse ").and_then(|()| self.sparse(f, sparse)),
        }
    }

    fn node(&self, f: &mut Formatter<'_>, id: NodeId, depth: usize) -> fmt::Result {
        let graph = self.graph;
        let node = &self.graph[id];
        separated(f, ("", " = "), node.outputs(), |f, output| match *output {
            Some(value) => self.typed(f, value, &graph[value].ty, graph[value].notes.as_deref()),
            None => f.write_str("_"),
        })?;
        op_name(&node.op).fmt(f)?;
        if let Some(schema) = node.op.schema()
            && self.opsets.resolve(node.op.domain(), node.op.name()) != node.op
        {
            write!(f, "@{}", schema.since)?;
        }
        separated(f, ("(", ")"), node.inputs(), |f, input| match *input {
            Some(value) => self.value(f, value),
            None => f.write_str("_"),
        })?;
        self.attributes(f, node.attributes(), depth)?;
        match self.detail {
            Detail::Outline => Ok(()),
            _ => self.remarks(f, &node.name, node.notes.as_deref(), node.origin.as_deref()),
        }
    }

    fn attributes(
        &self,
        f: &mut Formatter<'_>,
        attributes: &[Attribute],
        depth: usize,
    ) -> fmt::Result {
        if attributes.is_empty() {
            return Ok(());
        }
        separated(f, (" {", "}"), attributes, |f, attribute| {
            Word(&attribute.name).fmt(f)?;
            self.notes(f, attribute.notes.as_deref())?;
            f.write_str(" = ")?;
            self.attribute(f, &attribute.value, depth)
        })
    }

    fn attribute(&self, f: &mut Formatter<'_>, value: &AttrValue, depth: usize) -> fmt::Result {
        let open = format!("{} [", value.kind().name());
        let brackets = (open.as_str(), "]");
        match value {
            AttrValue::Float(x) => write!(f, "{x:?}"),
            AttrValue::Int(x) => x.fmt(f),
            AttrValue::String(x) => Quoted(x).fmt(f),
            AttrValue::Tensor(x) => self.tensor(f, x),
            AttrValue::Graph(x) => self.block(f, *x, depth),
            AttrValue::Sparse(x) => f.write_str("sparse ").and_then(|()| self.sparse(f, x)),
            AttrValue::Type(x) => write!(f, "type {x}"),
            AttrValue::Ints(x) => write!(f, "{x:?}"),
            AttrValue::Floats(x) => write!(f, "floats {x:?}"),
            AttrValue::Strings(x) => separated(f, brackets, x, |f, x| Quoted(x).fmt(f)),
            AttrValue::Tensors(x) => separated(f, brackets, x, |f, x| self.tensor(f, x)),
            AttrValue::Graphs(x) => separated(f, brackets, x, |f, x| self.block(f, *x, depth)),
            AttrValue::Sparses(x) => separated(f, brackets, x, |f, x| self.sparse(f, x)),
            AttrValue::Types(x) => separated(f, brackets, x, |f, x| x.fmt(f)),
            AttrValue::Reference(name, kind) => write!(f, "@{}: {}", Word(name), kind.name()),
        }
    }

    fn sparse(&self, f: &mut Formatter<'_>, sparse: &SparseTensor) -> fmt::Result {
        write!(f, "{:?} ", sparse.shape)?;
        self.tensor(f, &sparse.values)?;
        f.write_str(" ")?;
        self.tensor(f, &sparse.indices)
    }

    fn tensor(&self, f: &mut Formatter<'_>, tensor: &Tensor) -> fmt::Result {
        write!(f, "{} ", tensor.ty())?;
        if tensor.len() > OUTLINE_ELEMENTS && self.detail != Detail::Complete {
            return f.write_str("...");
        }
        elements(f, tensor)?;
        if self.detail == Detail::Complete
            && let Some((name, notes)) = tensor.label()
        {
            self.remarks(f, name, Some(notes), None)?;
        }
        Ok(())
    }

    fn notes(&self, f: &mut Formatter<'_>, notes: Option<&Notes>) -> fmt::Result {
        self.remarks(f, "", notes, None)
    }

    fn remarks(
        &self,
        f: &mut Formatter<'_>,
        name: &str,
        notes: Option<&Notes>,
        origin: Option<&Origin>,
    ) -> fmt::Result {
        let names = |names: &[crate::Name]| {
            format!("[{}]", names.iter().map(|name| Word(name)).format(", "))
        };
        let mut fields = vec![("name", Word(name).to_string())];
        if let Some(origin) = origin {
            fields.push(("rule", Word(origin.rule.as_deref().unwrap_or_default()).to_string()));
            fields.push(("sources", names(&origin.sources)));
            fields.push(("line", Word(origin.line.as_deref().unwrap_or_default()).to_string()));
        }
        if self.detail == Detail::Complete
            && let Some(notes) = notes
        {
            let entries = notes
                .metadata
                .iter()
                .map(|(key, value)| format!("{} = {}", Quoted(key), Quoted(value)));
            fields.push(("doc", Quoted(&notes.doc).to_string()));
            fields.push(("metadata", format!("{{{}}}", entries.format(", "))));
            fields.push(("denotations", names(&notes.denotations)));
            fields.push(("carried", Quoted(&notes.carried).to_string()));
        }
        fields.retain(|(_, text)| !matches!(text.as_str(), "\"\"" | "[]" | "{}"));
        if fields.is_empty() {
            return Ok(());
        }
        separated(f, (" #{", "}"), fields, |f, (key, text)| write!(f, "{key} = {text}"))
    }
}

/// Small tensors as numbers where those give back the same bits, and the rest in hex.
fn elements(f: &mut Formatter<'_>, tensor: &Tensor) -> fmt::Result {
    if let Some(strings) = tensor.strings() {
        return separated(f, ("[", "]"), strings, |f, string| Quoted(string).fmt(f));
    }
    if tensor.len() <= 1024 {
        if let Some(integers) = tensor.to_i64s() {
            return write!(f, "{integers:?}");
        }
        let floats =
            tensor.to_f64s().filter(|x| tensor.dtype().is_float() && !x.iter().any(|x| x.is_nan()));
        if let Some(floats) = floats {
            return separated(f, ("[", "]"), floats, |f, x| match tensor.dtype() {
                DType::F64 => write!(f, "{x:?}"),
                _ => write!(f, "{:?}", x as f32),
            });
        }
    }
    f.write_str("hex \"")?;
    for chunk in tensor.chunks() {
        let digits = |byte: &u8| {
            [byte >> 4, byte & 15].map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)]))
        };
        f.write_str(&tensor.read(chunk.clone()).iter().flat_map(digits).collect::<String>())?;
        tensor.release(chunk);
    }
    f.write_str("\"")
}
