//! The text form: what is printed parses to the same model, now and in later releases.

use graphlathe::ir::text::{self, Detail};
use graphlathe::ir::{DType, Dim, Graph, Operator, Place, Tensor, Type};
use graphlathe::{Destination, Model, load, load_bytes, to_bytes};

use crate::support::{fixture, message, model, must};

const EVERYTHING: &str = include_str!("fixtures/everything.v1.glir");

fn complete(model: &Model) -> String {
    text::print(model, Detail::Complete).to_string()
}

#[track_caller]
fn reparsed(model: &Model) -> Model {
    must(text::parse(&complete(model)))
}

#[track_caller]
fn assert_survives(tensor: Tensor) {
    let mut model = model(21, "graph g() { return }");
    let value = model.graph.add_constant(Graph::MAIN, "w", tensor.clone());
    model.graph.add_output(Graph::MAIN, value, tensor.ty());
    let graph = reparsed(&model).graph;
    assert_eq!(graph.constant(graph.outputs()[0].value()), Some(tensor), "{}", complete(&model));
}

#[test]
fn the_stored_file_of_version_1_opens_and_prints_as_it_is() {
    let (model, _) = must(load(fixture("everything.v1.glir")));
    assert_eq!(complete(&model), EVERYTHING);
}

#[test]
fn every_construct_survives_onnx() {
    let bytes = must(to_bytes(&must(text::parse(EVERYTHING))));
    let decoded = must(load_bytes(bytes.clone()));
    assert_eq!(must(to_bytes(&reparsed(&decoded))), bytes);
    assert_eq!(complete(&decoded), EVERYTHING);
}

#[test]
fn the_extension_chooses_the_text_form() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.glir");
    must(must(Destination::new(&path)).save(&must(text::parse(EVERYTHING))));
    assert_eq!(std::fs::read_to_string(path).unwrap(), EVERYTHING);
}

#[test]
fn any_bits_of_any_element_type_survive() {
    let mut random = fastrand::Rng::with_seed(1);
    for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::Str) {
        // Small tensors are printed as numbers, and large ones in hex.
        for shape in [&[][..], &[0, 3], &[3], &[2, 4], &[5, 300]].repeat(8) {
            let length = (shape.iter().product::<usize>() * dtype.bits()).div_ceil(8);
            let highest = if dtype == DType::Bool { 1 } else { u8::MAX };
            let bytes: Vec<u8> = (0..length).map(|_| random.u8(..=highest)).collect();
            assert_survives(must(Tensor::from_bytes(dtype, shape, bytes.into())));
        }
    }
}

#[test]
fn extreme_numbers_and_strings_survive() {
    assert_survives(Tensor::vector(&[-0.0, f32::MIN, f32::NEG_INFINITY, f32::from_bits(1)]));
    assert_survives(Tensor::vector(&[f32::from_bits(0xffc0_1234), 1.0]));
    assert_survives(Tensor::vector(&[f64::MAX, f64::from_bits(1), 0.1]));
    assert_survives(Tensor::vector(&[i64::MIN, i64::MAX]));
    assert_survives(Tensor::vector(&[u64::MAX, 0]));
    let every_byte: Vec<u8> = (0..=u8::MAX).collect();
    assert_survives(must(Tensor::from_strings(&[2], vec![every_byte.into(), "".into()])));
}

#[test]
fn odd_names_survive() {
    let names = [
        "_",
        "0",
        "-1",
        "1e5",
        "?",
        "a b",
        "a::b",
        "%a",
        "//a",
        "a//b",
        "return",
        "const",
        "graph",
        "f32",
        "max",
        "\"",
        "\\",
        "a\nb",
        "\0",
        "\u{1b}[0m",
        "größe",
        "\u{202e}",
    ];
    for name in names {
        let mut model = model(21, "graph g() { return }");
        let graph = &mut model.graph;
        let ty = Type::tensor(DType::F32, [Dim::symbol(name)]);
        graph[Graph::MAIN].name = name.into();
        let x = graph.add_input(Graph::MAIN, name, ty.clone());
        let op = Operator::opaque(name, name, name);
        let node = graph.add_node(Place::End(Graph::MAIN), op.clone(), [Some(x)], Vec::new(), []);
        graph[node].name = name.into();

        let printed = complete(&model);
        assert!(printed.chars().all(|c| c == '\n' || !c.is_control()), "{printed:?}");
        let graph = reparsed(&model).graph;
        let (x, node) = (graph.inputs()[0].value(), &graph[graph.walk()[0]]);
        assert_eq!([&graph[Graph::MAIN].name, &graph[x].name, &node.name], [name; 3], "{printed}");
        assert_eq!((&graph[x].ty, &node.op, node.input(0)), (&ty, &op, Some(x)), "{printed}");
    }
}

#[test]
fn values_of_one_name_stay_apart() {
    let mut model =
        model(21, "graph g(%x) { %a = Neg(%x) %b = Abs(%x) %y = Sub(%a, %b) return %y }");
    for value in model.graph.values().collect::<Vec<_>>() {
        model.graph[value].name = "same".into();
    }
    let graph = reparsed(&model).graph;
    let [neg, abs, sub] = graph.walk()[..] else { panic!("{}", complete(&model)) };
    assert_eq!(graph[sub].inputs(), [graph[neg].output(0), graph[abs].output(0)]);
    assert_eq!(graph[abs].input(0), Some(graph.inputs()[0].value()));
}

#[test]
fn errors_name_the_line() {
    let cases = [
        ("%y = Relu(x)", "expected `%`"),
        ("%y: f33[2] = Relu(%x)", "an element type"),
        ("const %x = f32[] [1.0]", "defined twice"),
        ("const %w = u8[1] [256]", "256 does not fit in u8"),
        ("const %w = f32[3] [1.0]", "needs 12 bytes"),
        ("const %w = f32[99] ...", "left out"),
        ("const %w = u8[1] hex \"f\"", "hex digits"),
        ("%y = Relu(%x) #{colour = \"red\"}", "unknown field \"colour\""),
    ];
    for (line, expected) in cases {
        let text = format!(
            "graphlathe 1\nmodel {{}}\n// A comment.\ngraph g(%x: f32[2]) {{\n{line}\nreturn %x\n}}"
        );
        let error = message(text::parse(&text));
        assert!(error.starts_with("line 5, ") && error.contains(expected), "{line}: {error}");
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    let end = EVERYTHING.find("}\n\nfunction").unwrap();
    for (cut, _) in EVERYTHING[..=end].char_indices() {
        assert!(text::parse(&EVERYTHING[..cut]).is_err(), "{}", &EVERYTHING[..cut]);
    }
}

#[test]
fn a_newer_version_is_refused() {
    let newer = EVERYTHING.replacen("graphlathe 1", "graphlathe 2", 1);
    let error = message(text::parse(&newer));
    assert!(error.ends_with("version 2 of the text form; the newest known is 1"), "{error}");
}
