//! Parses models, graphs and nodes.

use std::sync::Arc;

use super::cursor::{Cursor, ParseError, Parsed, list};
use super::header::{MAGIC, VERSION};
use crate::{
    AttrKind, AttrValue, Attribute, BlockId, Function, Graph, Model, ModelInfo, Name, Notes,
    Operator, Opsets, Origin, Place, Scopes, Type, ValueId, Weight,
};

/// Reads what [`print`](super::print) writes. Types of results and operator versions may be left out.
pub fn parse(text: &str) -> Result<Model, ParseError> {
    let mut cursor = Cursor::new(text.trim_start_matches('\u{feff}'));
    cursor.expect(MAGIC)?;
    let version: i64 = cursor.number()?;
    if !(1..=VERSION).contains(&version) {
        return Err(cursor.error(format!(
            "this is version {version} of the text form; the newest known is {VERSION}"
        )));
    }
    let info = info(&mut cursor)?;
    let (opsets, graph) = imports_and_graph(&mut cursor)?;
    let mut model = Model { graph, functions: Vec::new(), opsets, info };
    while !cursor.at_end() {
        model.functions.push(function(&mut cursor)?);
    }
    prefer_functions(&mut model);
    Ok(model)
}

/// A function takes the place of a dialect's operator of the same name.
fn prefer_functions(model: &mut Model) {
    let functions: Vec<Operator> =
        model.functions.iter().map(|function| function.op.clone()).collect();
    for graph in model.graphs_mut() {
        for node in graph.walk() {
            let Some(schema) = graph[node].op.schema() else { continue };
            let has_its_name =
                |op: &&Operator| op.domain() == schema.dialect.domain && op.name() == schema.name;
            if let Some(function) = functions.iter().find(has_its_name) {
                graph[node].op = function.clone();
            }
        }
    }
}

/// Reads the text form.
impl std::str::FromStr for Model {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Model, ParseError> {
        parse(text)
    }
}

fn info(cursor: &mut Cursor<'_>) -> Parsed<ModelInfo> {
    let mut info = ModelInfo::default();
    cursor.expect("model")?;
    cursor.fields(|cursor, key| {
        match key {
            "ir_version" => info.ir_version = cursor.number()?,
            "producer_name" => info.producer_name = cursor.bytes()?,
            "producer_version" => info.producer_version = cursor.bytes()?,
            "domain" => info.domain = cursor.bytes()?,
            "version" => info.version = Some(cursor.number()?),
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    info.notes = cursor.remarks()?.notes;
    Ok(info)
}

fn imports_and_graph(cursor: &mut Cursor<'_>) -> Parsed<(Opsets, Graph)> {
    let mut opsets = Opsets::default();
    while cursor.eat("opset") {
        opsets.0.push((cursor.name()?, cursor.number()?));
    }
    let mut parser =
        Parser { cursor, opsets: &opsets, graph: Graph::default(), scopes: Scopes::default() };
    parser.block(Graph::MAIN)?;
    let graph = parser.graph;
    Ok((opsets, graph))
}

fn function(cursor: &mut Cursor<'_>) -> Parsed<Function> {
    cursor.expect("function")?;
    let [domain, name, overload] = op_name(cursor)?;
    let parameters = list(cursor, "[]", Cursor::name)?;
    let opsets = &Opsets::default();
    let defaults = Parser { cursor, opsets, graph: Graph::default(), scopes: Scopes::default() }
        .attributes()?;
    if defaults.iter().any(|default| !default.value.blocks().is_empty()) {
        return Err(cursor.error("a subgraph as a function's default is not supported"));
    }
    let (opsets, body) = imports_and_graph(cursor)?;
    Ok(Function {
        op: Operator::opaque(&domain, &name, &overload),
        parameters,
        defaults,
        opsets,
        body,
    })
}

/// `domain::name:overload`, of which only the name is needed.
fn op_name(cursor: &mut Cursor<'_>) -> Parsed<[Name; 3]> {
    let first = cursor.name()?;
    let (domain, name) =
        if cursor.eat("::") { (first, cursor.name()?) } else { (Name::default(), first) };
    let overload = if cursor.eat(":") { cursor.name()? } else { Name::default() };
    Ok([domain, name, overload])
}

/// `%name: type #{notes}`, before it is brought into scope.
struct Declaration {
    name: Name,
    ty: Type,
    notes: Notes,
}

struct Parser<'p, 'a> {
    cursor: &'p mut Cursor<'a>,
    opsets: &'p Opsets,
    graph: Graph,
    scopes: Scopes,
}

impl<'a> AsMut<Cursor<'a>> for Parser<'_, 'a> {
    fn as_mut(&mut self) -> &mut Cursor<'a> {
        self.cursor
    }
}

impl Parser<'_, '_> {
    fn block(&mut self, block: BlockId) -> Parsed<()> {
        self.cursor.expect("graph")?;
        self.graph[block].name = self.cursor.name()?;
        self.scopes.enter(&self.graph, block);
        list(self, "()", |parser| parser.input(block))?;
        self.graph[block].notes = self.cursor.remarks()?.notes;
        self.cursor.open("{")?;
        while !self.cursor.eat("return") {
            if self.cursor.eat("const") {
                let value = self.definition()?;
                self.cursor.expect("=")?;
                self.weight(value)?;
            } else {
                self.node(block)?;
            }
        }
        while self.cursor.at("%") {
            let value = self.operand()?;
            let declared = self.annotation()?;
            if self.graph[value].ty == Type::Unknown {
                self.graph[value].ty = declared.clone();
            }
            self.graph.add_output(block, value, declared).notes =
                self.cursor.remarks()?.notes.boxed();
            self.cursor.eat(",");
        }
        self.scopes.leave();
        self.cursor.close("}")
    }

    fn annotation(&mut self) -> Parsed<Type> {
        if self.cursor.eat(":") { self.cursor.ty() } else { Ok(Type::Unknown) }
    }

    fn operand(&mut self) -> Parsed<ValueId> {
        self.cursor.expect("%")?;
        let name = self.cursor.name()?;
        Ok(self.scopes.find(&mut self.graph, &name))
    }

    fn definition(&mut self) -> Parsed<ValueId> {
        let declaration = self.declaration()?;
        self.define(declaration)
    }

    fn declaration(&mut self) -> Parsed<Declaration> {
        self.cursor.expect("%")?;
        Ok(Declaration {
            name: self.cursor.name()?,
            ty: self.annotation()?,
            notes: self.cursor.remarks()?.notes,
        })
    }

    fn define(&mut self, Declaration { name, ty, notes }: Declaration) -> Parsed<ValueId> {
        let value = self.scopes.define(&mut self.graph, &name);
        let value = value.ok_or_else(|| self.cursor.error(format!("{name:?} is defined twice")))?;
        self.graph[value].ty = ty;
        self.graph[value].notes = notes.boxed();
        Ok(value)
    }

    fn input(&mut self, block: BlockId) -> Parsed<()> {
        let value = self.definition()?;
        self.graph.make_input(value, block).notes = self.graph[value].notes.take();
        if self.cursor.eat("=") { self.weight(value) } else { Ok(()) }
    }

    fn weight(&mut self, value: ValueId) -> Parsed<()> {
        let weight = if self.cursor.eat("sparse") {
            Weight::Sparse(self.cursor.sparse()?)
        } else {
            Weight::Dense(self.cursor.labelled_tensor()?)
        };
        let annotated = self.graph[value].ty.clone();
        self.graph.set_weight(value, weight);
        if annotated != Type::Unknown {
            self.graph[value].ty = annotated;
        }
        Ok(())
    }

    fn node(&mut self, block: BlockId) -> Parsed<()> {
        let mut declarations = Vec::new();
        while !self.cursor.eat("=") {
            declarations.push(if self.cursor.eat("_") { None } else { Some(self.declaration()?) });
            self.cursor.eat(",");
        }
        let op = self.op()?;
        let inputs =
            list(self, "()", |p| if p.cursor.eat("_") { Ok(None) } else { p.operand().map(Some) })?;
        let attributes = self.attributes()?;
        let remarks = self.cursor.remarks()?;
        // Results come into scope after the subgraphs, which may use the same names.
        let outputs = declarations.into_iter().map(|d| d.map(|d| self.define(d)).transpose());
        let outputs = outputs.collect::<Parsed<Vec<_>>>()?;
        let node = self.graph.add_node(Place::End(block), op, inputs, attributes, outputs);
        let node = &mut self.graph[node];
        node.name = remarks.name;
        node.notes = remarks.notes.boxed();
        if remarks.origin != Origin::default() {
            node.origin = Some(Arc::new(remarks.origin));
        }
        Ok(())
    }

    fn op(&mut self) -> Parsed<Operator> {
        let [domain, name, overload] = op_name(self.cursor)?;
        Ok(if !overload.is_empty() {
            Operator::opaque(&domain, &name, &overload)
        } else if self.cursor.eat("@") {
            Operator::resolve(&domain, &name, self.cursor.number()?)
        } else {
            self.opsets.resolve(&domain, &name)
        })
    }

    fn attributes(&mut self) -> Parsed<Vec<Attribute>> {
        if !self.cursor.at("{") {
            return Ok(Vec::new());
        }
        list(self, "{}", |parser| {
            let name = parser.cursor.name()?;
            let notes = parser.cursor.remarks()?.notes.boxed();
            parser.cursor.expect("=")?;
            Ok(Attribute { name, value: parser.attribute()?, notes })
        })
    }

    fn subgraph(&mut self) -> Parsed<BlockId> {
        let block = self.graph.add_block("");
        self.block(block).map(|()| block)
    }

    fn attribute(&mut self) -> Parsed<AttrValue> {
        let cursor = &mut *self.cursor;
        Ok(if cursor.eat("@") {
            let name = cursor.name()?;
            cursor.expect(":")?;
            AttrValue::Reference(name, cursor.keyword("an attribute type", AttrKind::from_name)?)
        } else if cursor.at("\"") {
            AttrValue::String(cursor.bytes()?)
        } else if cursor.at("[") {
            AttrValue::Ints(list(cursor, "[]", Cursor::number)?)
        } else if cursor.at_tensor() {
            AttrValue::Tensor(cursor.labelled_tensor()?)
        } else if cursor.peek_word() == "graph" {
            AttrValue::Graph(self.subgraph()?)
        } else if cursor.eat("sparse") {
            AttrValue::Sparse(cursor.sparse()?)
        } else if cursor.eat("type") {
            AttrValue::Type(cursor.ty()?)
        } else if cursor.eat("floats") {
            AttrValue::Floats(list(cursor, "[]", Cursor::number)?)
        } else if cursor.eat("strings") {
            AttrValue::Strings(list(cursor, "[]", Cursor::bytes)?)
        } else if cursor.eat("tensors") {
            AttrValue::Tensors(list(cursor, "[]", Cursor::labelled_tensor)?)
        } else if cursor.eat("sparse_tensors") {
            AttrValue::Sparses(list(cursor, "[]", Cursor::sparse)?)
        } else if cursor.eat("type_protos") {
            AttrValue::Types(list(cursor, "[]", Cursor::ty)?)
        } else if cursor.eat("graphs") {
            AttrValue::Graphs(list(self, "[]", Parser::subgraph)?)
        } else if cursor.peek_number().parse::<i64>().is_ok() {
            AttrValue::Int(cursor.number()?)
        } else {
            AttrValue::Float(cursor.number()?)
        })
    }
}
