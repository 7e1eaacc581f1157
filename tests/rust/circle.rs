//! Circle through the library: the legalized graph as text, and weights that stay recipes.

use fastrand::Rng;
use graphlathe::circle::{FINISH, LEGALIZE, PREPARE};
use graphlathe::ir::text::{self, Detail};
use graphlathe::ir::{DType, Tensor};
use graphlathe::{Destination, Model};
use insta::assert_snapshot;

use crate::support::{compiler, count, message, model, must, outline};

fn legalized(graph: &str) -> Model {
    let pipeline = must([PREPARE, LEGALIZE, FINISH].join(",").parse());
    must(compiler().transform(model(21, graph), pipeline)).0
}

fn written(model: &Model) -> Result<Vec<u8>, graphlathe::Error> {
    let folder = must(tempfile::tempdir());
    let path = folder.path().join("model.circle");
    Destination::new(&path)?.save(model)?;
    Ok(must(std::fs::read(path)))
}

/// The operators in order.
fn operators(model: &Model) -> String {
    let names = model.graph.walk().into_iter().map(|node| model.graph[node].op.name());
    names.collect::<Vec<_>>().join(" ")
}

const RESIDUAL: &str = "graph g(%x: f32[1, 2, 3, 3]) {
    const %w = f32[2, 2, 1, 1] [1.0, 2.0, 3.0, 4.0]
    %a = Conv(%x, %w)
    %r = Relu(%a)
    %b = Conv(%r, %w)
    %s = Add(%b, %r)
    %y = Relu(%s)
    return %y
}";

const QUANTIZED: &str = "graph g(%x: f32[1, 2, 3, 3]) {
    const %s = f32[] [0.5]
    const %z = u8[] [128]
    const %w = i8[2, 2, 1, 1] [1, 2, 3, 4]
    const %scales = f32[2] [0.25, 0.125]
    const %bias = f32[2] [1.0, -1.0]
    %q = QuantizeLinear(%x, %s, %z)
    %real = DequantizeLinear(%q, %s, %z)
    %weights = DequantizeLinear(%w, %scales) {axis = 0}
    %c = Conv(%real, %weights, %bias)
    %y = QuantizeLinear(%c, %s, %z)
    return %y
}";

#[test]
fn a_residual_block_keeps_its_channels_last() {
    let model = legalized(RESIDUAL);
    assert_snapshot!(operators(&model), @"TRANSPOSE CONV_2D CONV_2D ADD TRANSPOSE");
    assert_eq!(outline(&model).matches("activation = \"RELU\"").count(), 2);
}

#[test]
fn parameters_are_in_the_types() {
    let model = legalized(QUANTIZED);
    assert_eq!(count(&model, "DEQUANTIZE"), 0);
    let text = text::print(&model, Detail::Complete).to_string();
    assert!(text.contains("i8<[0.25, 0.125], [0, 0], 0>[2, 1, 1, 2]"), "{text}");
    assert!(text.contains("i32<[0.125, 0.0625], [0, 0], 0>[2] = i32[2] [8, -16]"), "{text}");
    assert!(text.contains("%y: u8<[0.5], [128]>[1, 2, 3, 3]"), "{text}");
}

#[test]
fn a_legalized_model_is_written_the_same_after_a_trip_through_text() {
    for graph in [RESIDUAL, QUANTIZED] {
        let model = legalized(graph);
        let read = must(text::parse(&text::print(&model, Detail::Complete).to_string()));
        assert!(must(written(&read)) == must(written(&model)));
    }
}

#[test]
fn the_verifier_knows_circles_operators() {
    let text = text::print(&legalized(RESIDUAL), Detail::Complete).to_string();
    let broken = must(text::parse(&text.replace("padding = \"VALID\", ", "")));
    assert!(message(written(&broken)).contains("attribute \"padding\" is required"));
}

/// A transpose and a slice, as the arguments of [`Tensor::strided`].
#[derive(Default)]
struct View {
    sizes: Vec<usize>,
    offset: usize,
    strides: Vec<isize>,
}

impl View {
    fn random(random: &mut Rng, shape: &[usize]) -> View {
        let mut axes: Vec<_> = (0..shape.len()).collect();
        random.shuffle(&mut axes);
        let mut view = View::default();
        for axis in axes {
            let start = random.usize(..shape[axis]) / 2;
            let step = random.usize(1..=2);
            let stride: usize = shape[axis + 1..].iter().product();
            view.sizes.push((shape[axis] - start).div_ceil(step));
            view.strides.push((stride * step) as isize);
            view.offset += start * stride;
        }
        view
    }

    fn of(&self, tensor: &Tensor) -> Option<Tensor> {
        tensor.strided(&self.sizes, self.offset, &self.strides)
    }
}

#[test]
fn a_view_of_a_recipe_is_a_recipe() {
    let random = &mut Rng::with_seed(5);
    for round in 0..2000 {
        let mut shape: Vec<_> = (0..random.usize(1..=4)).map(|_| random.usize(1..=6)).collect();
        let count = shape.iter().product();
        let mut recipe = Tensor::new(&shape, (0..count).map(|index| index as f32));
        for _ in 0..random.usize(1..=3) {
            let axis = random.usize(..shape.len());
            let factors: Vec<_> = (0..shape[axis]).map(|_| random.i8(..).into()).collect();
            let view = View::random(random, &shape);
            let next = match random.u8(..3) {
                0 => recipe.scaled(&factors, shape[axis + 1..].iter().product()),
                1 => recipe.converted(DType::BF16).and_then(|half| half.converted(DType::F32)),
                _ => view.of(&recipe),
            };
            recipe = next.unwrap();
            shape = recipe.shape().to_vec();
        }
        // A view of other axes than the recipe's may be declined, but must not be wrong.
        let regroups = round % 2 == 1;
        if regroups {
            shape.reverse();
            recipe = recipe.reshaped(&shape).unwrap();
        }
        let held = Tensor::new(&shape, recipe.to_vec::<f32>().unwrap());
        let view = View::random(random, &shape);
        match view.of(&recipe) {
            Some(deferred) => assert!(Some(deferred) == view.of(&held)),
            None => assert!(regroups),
        }
    }
}
