//! Pipelines as text, and how they are run.

use graphlathe::rewrite::manager::{Options, Pipeline};
use insta::assert_snapshot;

use crate::support::{compiler, count, message, model, must, refusal};

const IDENTITIES: &str = "graph g(%x: f32[2]) {
    %a = Identity(%x)
    %b = Identity(%a)
    %c = Identity(%b)
    %y = Relu(%c)
    return %y: f32[2]
}";

#[test]
fn a_pipeline_prints_back_without_its_spaces() {
    let text = r#" sort , fixpoint( simplify, fixpoint(share) ), fuse{},
        fix-shapes{ input = "x=1,3", dim="n=1" }, convert-opset{to="17"} "#;
    let pipeline: Pipeline = must(text.parse());
    assert_snapshot!(pipeline, @r#"sort,fixpoint(simplify,fixpoint(share)),fuse,fix-shapes{input="x=1,3",dim="n=1"},convert-opset{to=17}"#);
    assert_eq!(must(pipeline.to_string().parse::<Pipeline>()), pipeline);
}

#[test]
fn any_value_of_an_option_survives() {
    let alphabet = ['a', '"', '\\', ',', '=', '{', '}', '(', ')', ' ', '\n', 'é'];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let values = [(); 2].map(|()| {
            (0..random.usize(..5)).map(|_| random.choice(alphabet).unwrap()).collect::<String>()
        });
        let mut pipeline = Pipeline::default();
        pipeline.push("pass", Options::default().with("keep", values));
        assert_eq!(must(pipeline.to_string().parse::<Pipeline>()), pipeline);
    }
}

#[test]
fn a_malformed_pipeline_says_what_is_missing() {
    let texts = ["", "sort,", "sort share", "fixpoint(sort", "a{to}", "a{to=}", "a{to=\"17}"];
    assert_snapshot!(texts.map(|text| message(text.parse::<Pipeline>())).join("\n"), @r#"
    the pipeline needs the name of a pass at its end
    the pipeline needs the name of a pass at its end
    the pipeline needs a comma at "share"
    the pipeline needs `)` at its end
    the pipeline needs `=` at "}"
    the pipeline needs a value at "}"
    the pipeline needs a closing quote at "17}"
    "#);
}

#[test]
fn wrong_options_are_named() {
    let texts =
        ["sort{fast=1}", "convert-opset", "convert-opset{to=new}", "convert-opset{to=17,to=18}"];
    assert_snapshot!(texts.map(|text| refusal(17, text, IDENTITIES)).join("\n"), @r#"
    sort has no option "fast"; it has none
    convert-opset: the option to is required
    convert-opset: to=new: invalid digit found in string
    convert-opset: the option to is given twice
    "#);
}

#[test]
fn an_unknown_pass_is_refused_with_the_known_ones() {
    let error = refusal(17, "simplfy", IDENTITIES);
    assert!(error.contains("\"simplfy\"") && error.contains("simplify"), "{error}");
}

#[test]
fn canonicalize_and_legalize_are_implied_only_where_needed() {
    let passes = |text: &str| {
        let (_, report) = must(compiler().transform(model(17, IDENTITIES), must(text.parse())));
        report.passes.into_iter().map(|record| record.pass).collect::<Vec<_>>()
    };
    assert_eq!(passes("sort"), ["sort"]);
    assert_eq!(
        passes("sort,fixpoint(simplify)"),
        ["sort", "canonicalize", "simplify", "simplify", "legalize"]
    );
}

#[test]
fn rewrites_can_be_limited_or_skipped() {
    let left = |stop_after: Option<usize>, skip: &[&str]| {
        let mut compiler = compiler();
        compiler.settings.stop_after = stop_after;
        compiler.settings.skip = skip.iter().map(ToString::to_string).collect();
        let (model, _) = must(compiler.transform(model(17, IDENTITIES), must("simplify".parse())));
        count(&model, "Identity")
    };
    assert_eq!([Some(0), Some(1), Some(2), None].map(|limit| left(limit, &[])), [3, 2, 1, 0]);
    assert_eq!([left(None, &["identity"]), left(None, &["simplify"])], [3, 3]);
}
