//! How a node calls its operator.

use graphlathe_ir::dialect::{STANDARD, Schema};
use graphlathe_ir::{AttrValue, Attribute, DType, Name, Node, Op, Type, name};

/// Not an expression, so the engine stops at it. The real name is in the node's metadata.
const FOREIGN: &str = "foreign::Operator";

/// The schema of a standard operator.
pub(crate) fn schema(node: &Node) -> Option<&'static Schema> {
    node.op.schema().filter(|schema| schema.dialect.domain == STANDARD)
}

/// What the engine calls.
pub(crate) fn function(node: &Node) -> Name {
    schema(node).map_or(FOREIGN.into(), |schema| name!("onnx::{}", schema.name))
}

/// The id of the parameter that holds the call. In a variadic call, the engine passes every port
/// and parameter as an operand unless it is an attribute or has this prefix.
pub(crate) fn call_id(node: &Node) -> Name {
    name!("onnx_{}", schema(node).map_or("foreign", |schema| schema.name))
}

/// Where an input goes in the call.
pub(crate) struct Slot {
    /// The key among the arguments.
    pub formal: &'static str,
    /// The id of its port or parameter.
    pub id: Name,
    /// Whether the argument is a list.
    pub is_in_list: bool,
}

pub(crate) fn slot(node: &Node, index: usize) -> Slot {
    let in_list = |formal| Slot { formal, id: name!("{formal}_{index}"), is_in_list: true };
    match schema(node).and_then(|schema| schema.input(index)) {
        Some(formal) if formal.repeats() => in_list(formal.name),
        Some(formal) => Slot { formal: formal.name, id: formal.name.into(), is_in_list: false },
        None => in_list("inputs"),
    }
}

/// The expression for one of the results. The engine asks for all that the schema has.
pub(crate) fn result(node: &Node, index: usize, ty: &Type) -> String {
    let has_one_result = schema(node).is_some_and(|schema| match schema.outputs.as_slice() {
        [only] => !only.repeats(),
        _ => false,
    });
    let result =
        if has_one_result { call_id(node).into() } else { format!("{}[{index}]", call_id(node)) };
    // The engine computes i32 in i64, where nothing wraps.
    if ty.dtype() == Some(DType::I32) { format!("{result}.astype('int32')") } else { result }
}

/// The attributes to write: those given, less text that is the default.
pub(crate) fn attributes(node: &Node) -> Vec<Attribute> {
    let is_default_text = |given: &Attribute| {
        let formal = schema(node).and_then(|schema| schema.attribute(&given.name));
        matches!(given.value, AttrValue::String(_))
            && formal.is_some_and(|formal| formal.default.as_ref() == Some(&given.value))
    };
    let mut attributes = node.attributes().to_vec();
    attributes.retain(|attribute| !is_default_text(attribute));
    // The engine reads this one without a default.
    if node.op.is(Op::BatchNormalization) && node.given("training_mode").is_none() {
        attributes.push(Attribute::new("training_mode", 0));
    }
    attributes
}

/// The ids that the node's own ports and parameters have or may have.
pub(crate) fn ids_in_use(node: &Node) -> impl Iterator<Item = Name> {
    let formals = schema(node).into_iter().flat_map(|schema| {
        let attributes = schema.attributes.iter().map(|attribute| attribute.name);
        schema.inputs.iter().map(|input| input.name).chain(attributes).map(Name::new)
    });
    let slots = (0..node.inputs().len()).map(|index| slot(node, index).id);
    formals.chain(slots).chain([call_id(node)])
}
