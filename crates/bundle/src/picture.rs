//! A pipeline as boxes and arrows.

use graphlathe_inspect::Category;
use graphlathe_inspect::picture::Diagram;

use crate::{Pipeline, Port};

const TERMINAL: &str = "#ffffff";

impl Pipeline {
    /// A picture of the inputs, the models and the outputs, as SVG.
    pub fn svg(&self) -> String {
        let mut diagram = Diagram::default();
        let terminal = |diagram: &mut Diagram, port: &Port| {
            diagram.add([port.name.clone(), port.ty().to_string()], TERMINAL)
        };
        let inputs: Vec<_> =
            self.inputs.iter().map(|&id| terminal(&mut diagram, self.input(id))).collect();
        let models = self.stages.iter();
        let models: Vec<_> =
            models.map(|stage| diagram.add([&stage.name], Category::Product.colour())).collect();
        for (id, input) in self.inputs.iter().zip(inputs) {
            diagram.connect(input, models[id.stage], "");
        }
        for link in &self.links {
            let from = self.output(link.from);
            let to = self.input(link.to);
            let when = if link.feedback { ", next step" } else { "" };
            let label = format!("{} → {}: {}{when}", from.name, to.name, to.ty());
            diagram.connect(models[link.from.stage], models[link.to.stage], label);
        }
        for &id in &self.outputs {
            let output = terminal(&mut diagram, self.output(id));
            diagram.connect(models[id.stage], output, "");
        }
        diagram.svg()
    }
}
