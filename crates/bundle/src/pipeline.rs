//! Models, their ports, and the wires between them.

use std::collections::{HashMap, HashSet};

use graphlathe_ir::{DType, Graph, Type};
use itertools::Itertools;

use crate::Problems;

/// The most elements of a port's tensor.
const MAX_ELEMENTS: usize = 1 << 30;

/// An input or output of a model. It binds to the model by its position, not its name.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// Holds no `/`.
    pub name: String,
    /// One that PyTorch has.
    pub dtype: DType,
    /// Always static.
    pub shape: Vec<usize>,
}

/// One model of a pipeline.
#[derive(Clone, Debug)]
pub struct Stage {
    /// Holds no `/`.
    pub name: String,
    /// The model's inputs that have no default, in order.
    pub inputs: Vec<Port>,
    /// The model's outputs, in order.
    pub outputs: Vec<Port>,
}

/// The wires as people write them, with each port as `MODEL/PORT`.
#[derive(Clone, Debug, Default)]
pub struct Wiring {
    /// From an output to an input, within a step.
    pub data: Vec<(String, String)>,
    /// From an output to an input, one step later.
    pub feedback: Vec<(String, String)>,
    /// What the caller feeds on each step.
    pub inputs: Vec<String>,
    /// What the caller gets from each step.
    pub outputs: Vec<String>,
}

/// An input or an output, by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortId {
    /// Among the pipeline's stages.
    pub stage: usize,
    /// Among that stage's inputs or outputs.
    pub index: usize,
}

/// A wire.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// An output.
    pub from: PortId,
    /// An input.
    pub to: PortId,
    /// Whether the value arrives one step later.
    pub feedback: bool,
}

/// Models in the order in which they run, with wiring that has been checked.
#[derive(Clone, Debug)]
pub struct Pipeline {
    pub(crate) stages: Vec<Stage>,
    pub(crate) links: Vec<Link>,
    pub(crate) inputs: Vec<PortId>,
    pub(crate) outputs: Vec<PortId>,
}

impl Port {
    /// The type of its tensor.
    pub fn ty(&self) -> Type {
        Type::tensor(self.dtype, self.shape.iter().map(|&size| size as i64))
    }
}

impl Stage {
    /// A port's name as `MODEL/PORT`.
    pub fn key(&self, port: &Port) -> String {
        format!("{}/{}", self.name, port.name)
    }

    fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        // LEAPP keeps the pipeline's outputs under the last of these.
        if self.name.is_empty() || self.name.contains('/') || self.name == "==out==" {
            problems.push(format!("{:?} cannot be the name of a model", self.name));
        }
        if self.outputs.is_empty() {
            problems.push(format!("the model {:?} has no outputs", self.name));
        }
        for ports in [&self.inputs, &self.outputs] {
            let repeated = ports.iter().map(|port| self.key(port)).duplicates();
            problems.extend(repeated.map(|key| format!("two ports are named {key:?}")));
        }
        for port in self.inputs.iter().chain(&self.outputs) {
            if port.name.contains('/') {
                problems.push(format!("the name of the port {:?} holds a /", port.name));
            }
            let count = port.shape.iter().try_fold(1, |n: usize, &size| n.checked_mul(size.max(1)));
            if count.is_none_or(|count| count > MAX_ELEMENTS) {
                problems.push(format!("{:?} has more than 2^30 elements", self.key(port)));
            }
        }
        problems
    }
}

/// Finds the ports of one side by name.
struct Directory<'a> {
    side: &'static str,
    stages: &'a [Stage],
    ports: fn(&Stage) -> &[Port],
    ids: HashMap<String, PortId>,
}

impl<'a> Directory<'a> {
    fn new(side: &'static str, stages: &'a [Stage], ports: fn(&Stage) -> &[Port]) -> Self {
        let mut ids = HashMap::new();
        for (stage, own) in stages.iter().enumerate() {
            let each = ports(own).iter().enumerate();
            ids.extend(each.map(|(index, port)| (own.key(port), PortId { stage, index })));
        }
        Directory { side, stages, ports, ids }
    }

    fn find(&self, key: &str, problems: &mut Vec<String>) -> Option<PortId> {
        let found = self.ids.get(key).copied();
        if found.is_none() {
            let model = key.split_once('/').map(|(model, _)| model);
            let stage = self.stages.iter().find(|stage| Some(stage.name.as_str()) == model);
            let (what, names): (_, Vec<_>) = match stage {
                Some(stage) => ("it has", (self.ports)(stage).iter().map(|p| &p.name).collect()),
                None => ("the models are", self.stages.iter().map(|stage| &stage.name).collect()),
            };
            problems.push(format!("{key:?} is not an {} of a model; {what} {names:?}", self.side));
        }
        found
    }

    /// Every port, in order.
    fn all(&self) -> impl Iterator<Item = (&String, PortId)> {
        self.ids.iter().map(|(key, id)| (key, *id)).sorted_by_key(|(_, id)| (id.stage, id.index))
    }
}

impl Pipeline {
    /// Checks names, types, shapes, routes and order. `preset` are the inputs with an initial value,
    /// which need no other source.
    pub fn new(stages: Vec<Stage>, wiring: &Wiring, preset: &[&str]) -> Result<Pipeline, Problems> {
        let mut problems: Vec<_> = stages.iter().flat_map(Stage::problems).collect();
        let repeated = stages.iter().map(|stage| &stage.name).duplicates();
        problems.extend(repeated.map(|name| format!("two models are named {name:?}")));
        if stages.is_empty() {
            problems.push("there are no models".into());
        }
        Problems::check(problems)?;

        let mut problems = Vec::new();
        let ins = Directory::new("input", &stages, |stage| &stage.inputs);
        let outs = Directory::new("output", &stages, |stage| &stage.outputs);
        let mut links = Vec::new();
        for (wires, feedback) in [(&wiring.data, false), (&wiring.feedback, true)] {
            for (from, to) in wires {
                let from = outs.find(from, &mut problems);
                let to = ins.find(to, &mut problems);
                if let (Some(from), Some(to)) = (from, to) {
                    links.push(Link { from, to, feedback });
                }
            }
        }
        let inputs = wiring.inputs.iter().filter_map(|key| ins.find(key, &mut problems)).collect();
        let outputs = wiring.outputs.iter().unique();
        let outputs = outputs.filter_map(|key| outs.find(key, &mut problems)).collect();
        let preset = preset.iter().filter_map(|key| ins.find(key, &mut problems)).collect();
        // A misspelt port would also be reported as unrouted.
        Problems::check(problems)?;

        let pipeline = Pipeline { stages: stages.clone(), links, inputs, outputs };
        let mut problems = pipeline.route_problems(&ins, &outs, &preset);
        problems.extend(pipeline.links.iter().flat_map(|link| pipeline.link_problems(link)));
        Problems::check(problems).map(|()| pipeline)
    }

    fn route_problems(
        &self,
        ins: &Directory<'_>,
        outs: &Directory<'_>,
        preset: &HashSet<PortId>,
    ) -> Vec<String> {
        let fed = self.links.iter().map(|link| link.to).chain(self.inputs.clone()).counts();
        let read: HashSet<_> =
            self.links.iter().map(|link| link.from).chain(self.outputs.clone()).collect();
        let inputs = ins.all().filter_map(|(key, id)| match fed.get(&id) {
            None if !preset.contains(&id) => Some(format!(
                "nothing feeds {key:?}; connect it, or make it an input of the pipeline"
            )),
            Some(count @ 2..) => Some(format!("{key:?} has {count} sources")),
            _ => None,
        });
        let outputs = outs.all().filter(|(_, id)| !read.contains(id)).map(|(key, _)| {
            format!("{key:?} leads nowhere; connect it, or make it an output of the pipeline")
        });
        inputs.chain(outputs).collect()
    }

    /// LEAPP hands a value on as soon as it is made, whatever the kind of wire. So it is the order
    /// of the models that decides whether it arrives in this step or the next.
    fn link_problems(&self, link: &Link) -> Vec<String> {
        let from = self.output_key(link.from);
        let to = self.input_key(link.to);
        let given = self.output(link.from).ty();
        let taken = self.input(link.to).ty();
        let mut problems = Vec::new();
        if given != taken {
            problems.push(format!("{from:?} is {given}, but {to:?} is {taken}"));
        }
        let leads_forward = link.from.stage < link.to.stage;
        if link.feedback && leads_forward {
            problems.push(format!(
                "{to:?} would get the feedback {from:?} a step early, since models run in the file's order"
            ));
        }
        if !link.feedback && !leads_forward {
            problems.push(format!(
                "{to:?} would get {from:?} a step late, since models run in the file's order"
            ));
        }
        problems
    }

    /// The models, in the order in which they run.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// The wires between them.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// What the caller feeds on each step.
    pub fn inputs(&self) -> &[PortId] {
        &self.inputs
    }

    /// What the caller gets from each step.
    pub fn outputs(&self) -> &[PortId] {
        &self.outputs
    }

    /// The inputs that feedback leads to.
    pub fn state(&self) -> impl Iterator<Item = PortId> {
        self.links.iter().filter(|link| link.feedback).map(|link| link.to)
    }

    /// An input of a model.
    pub fn input(&self, id: PortId) -> &Port {
        &self.stages[id.stage].inputs[id.index]
    }

    /// An output of a model.
    pub fn output(&self, id: PortId) -> &Port {
        &self.stages[id.stage].outputs[id.index]
    }

    /// An input's name, as `MODEL/PORT`.
    pub fn input_key(&self, id: PortId) -> String {
        self.stages[id.stage].key(self.input(id))
    }

    /// An output's name, as `MODEL/PORT`.
    pub fn output_key(&self, id: PortId) -> String {
        self.stages[id.stage].key(self.output(id))
    }

    /// A graph that only has these inputs, for reading arrays that must fit them.
    pub fn signature(&self, inputs: impl IntoIterator<Item = PortId>) -> Graph {
        let mut graph = Graph::default();
        for id in inputs {
            graph.add_input(Graph::MAIN, self.input_key(id), self.input(id).ty());
        }
        graph
    }
}
