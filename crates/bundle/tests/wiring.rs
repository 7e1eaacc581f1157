//! The order of models, and the manifest as it was first written.

use graphlathe_bundle::{Manifest, Pipeline, Port, Stage, Wiring, in_running_order};
use graphlathe_ir::DType;
use itertools::Itertools;

#[test]
fn version_1_is_still_read() {
    let manifest = Manifest::parse(include_str!("bundle.v1.yaml")).unwrap();
    let pipeline = Pipeline::new(manifest.stages().unwrap(), &manifest.wiring(), &[]).unwrap();
    let state = pipeline.state().exactly_one().ok().unwrap();
    assert_eq!(pipeline.input_key(state), "cell/h_in");
    assert_eq!(pipeline.input(state).dtype, DType::F16);
    assert_eq!(manifest.other_checksums().unwrap()["cell.onnx.data"], "22");
}

/// Each model has two inputs, which are fed at random, and one output.
fn random_wiring(random: &mut fastrand::Rng, count: usize) -> (Vec<Stage>, Wiring) {
    let port = |name: &str| Port { name: name.into(), dtype: DType::F32, shape: vec![1] };
    let (mut stages, mut wiring) = (Vec::new(), Wiring::default());
    for model in 0..count {
        let (inputs, outputs) = (vec![port("a"), port("b")], vec![port("y")]);
        stages.push(Stage { name: model.to_string(), inputs, outputs });
        wiring.outputs.push(format!("{model}/y"));
        for input in ["a", "b"] {
            let wire = (format!("{}/y", random.usize(..count)), format!("{model}/{input}"));
            match random.u8(..4) {
                0 => wiring.data.push(wire),
                1 => wiring.feedback.push(wire),
                _ => wiring.inputs.push(wire.1),
            }
        }
    }
    (stages, wiring)
}

#[test]
fn an_order_is_found_whenever_there_is_one_and_a_manifest_keeps_it() {
    let mut found = 0;
    for seed in 0..200 {
        let (stages, wiring) = random_wiring(&mut fastrand::Rng::with_seed(seed), 4);
        let mut orders = stages.iter().cloned().permutations(stages.len());
        let exists = orders.any(|order| Pipeline::new(order, &wiring, &[]).is_ok());
        let ordered = in_running_order(stages, &wiring);
        assert_eq!(ordered.is_ok(), exists, "seed {seed}");
        let Ok(ordered) = ordered else { continue };

        let (pipeline, mut text) = (Pipeline::new(ordered, &wiring, &[]).unwrap(), Vec::new());
        Manifest::new(&pipeline).unwrap().write(&mut text).unwrap();
        let read = Manifest::parse(str::from_utf8(&text).unwrap()).unwrap();
        let again = Pipeline::new(read.stages().unwrap(), &read.wiring(), &[]).unwrap();
        assert_eq!(again.links().len(), pipeline.links().len(), "seed {seed}");
        found += 1;
    }
    assert!((40..160).contains(&found), "{found}");
}
