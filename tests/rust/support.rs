//! What the tests share.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use graphlathe::ir::evaluate::Evaluator;
use graphlathe::ir::text::{self, Detail};
use graphlathe::runtime::{OnnxRuntime, RuntimeOptions};
use graphlathe::{Compiler, Model, Report};

static RUNTIME: LazyLock<OnnxRuntime> =
    LazyLock::new(|| OnnxRuntime::new(RuntimeOptions { offline: true, ..Default::default() }));

/// Whether models can be run. A test skips what needs that, unless the environment forbids skipping.
pub fn has_runtime() -> bool {
    static ABSENCE: LazyLock<Option<String>> = LazyLock::new(|| {
        let probe = model(17, "graph g(%x: f32[1]) { %y = Relu(%x) return %y: f32[1] }");
        match RUNTIME.accepts(&probe) {
            Ok(()) => None,
            Err(error) if !error.is_of_model() => Some(error.to_string()),
            Err(error) => panic!("{error}"),
        }
    });
    let Some(reason) = &*ABSENCE else { return true };
    let is_required = std::env::var("GRAPHLATHE_REQUIRE_RUNTIME").is_ok_and(|value| value == "1");
    assert!(!is_required, "GRAPHLATHE_REQUIRE_RUNTIME is set, but {reason}");
    false
}

pub fn compiler<'a>() -> Compiler<'a> {
    let mut compiler = Compiler::new(&*RUNTIME);
    compiler.settings.verify_each = true;
    compiler
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("rust/fixtures").join(name)
}

/// `body` is the text form from the standard opset's line on: other opsets, the graph, functions.
#[track_caller]
pub fn model(opset: i64, body: &str) -> Model {
    must(text::parse(&format!("graphlathe 1 model {{ir_version = 10}} opset \"\" {opset} {body}")))
}

/// The opsets and the graph.
pub fn outline(model: &Model) -> String {
    let text = text::print(model, Detail::Outline).to_string();
    text.lines().skip(2).collect::<Vec<_>>().join("\n")
}

pub fn count(model: &Model, op: &str) -> usize {
    model.graph.walk().into_iter().filter(|&node| model.graph[node].op.name() == op).count()
}

/// Like `unwrap`, but shows the message that a user would see.
#[track_caller]
pub fn must<T>(result: Result<T, impl std::fmt::Display>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
pub fn message<T>(result: Result<T, impl std::fmt::Display>) -> String {
    result.err().expect("this should have failed").to_string()
}

/// Runs the result against the original where there is a runtime, so that no snapshot can record a
/// wrong rewrite.
#[track_caller]
pub fn checked(compiler: &mut Compiler<'_>, model: Model, passes: &str) -> (Model, Report) {
    compiler.settings.verify = has_runtime();
    let (model, report) = must(compiler.transform(model, must(passes.parse())));
    if has_runtime() {
        assert!(report.check.as_ref().is_some_and(|check| check.passed() && !check.partial));
    }
    (model, report)
}

/// The outline of what `passes` make of `body`.
#[track_caller]
pub fn transform(opset: i64, passes: &str, body: &str) -> String {
    outline(&checked(&mut compiler(), model(opset, body), passes).0)
}

#[track_caller]
pub fn refusal(opset: i64, passes: &str, body: &str) -> String {
    message(compiler().transform(model(opset, body), must(passes.parse())))
}
