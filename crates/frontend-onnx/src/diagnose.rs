//! Says what a file is when it is not an ONNX model.

use graphlathe_ir::verify::MAX_NESTING;
use prost::DecodeError;

/// `error` is `None` if the bytes decode, but hold no graph.
pub(crate) fn explain(bytes: &[u8], error: Option<DecodeError>) -> String {
    let at = |offset: usize, magic: &[u8]| {
        bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic))
    };
    let instead = |what: &str| format!("this is {what}, not an ONNX model");
    if bytes.is_empty() {
        "the file is empty".into()
    } else if let Some(cause) = graphlathe_files::stand_in(bytes) {
        cause.into()
    } else if at(0, b"PK\x03\x04") {
        instead("a zip archive, such as a PyTorch checkpoint") + "; unpack it or export it to ONNX"
    } else if at(0, b"\x1f\x8b") {
        instead("a gzip archive") + "; unpack it first"
    } else if at(4, b"ORTM") {
        instead("ONNX Runtime's own .ort format")
    } else if at(4, b"TFL3") {
        instead("a TensorFlow Lite model")
    } else if at(0, b"GGUF") {
        instead("a GGUF file")
    } else if at(8, b"{\"") {
        instead("a safetensors file of weights")
    } else {
        let graphless = || "it holds no graph: the file is truncated, corrupt or not ONNX".into();
        error.map_or_else(graphless, undecodable)
    }
}

pub(crate) fn undecodable(error: DecodeError) -> String {
    let error = error.to_string();
    if error.contains("recursion limit") {
        return too_deep();
    }
    let cause = error.rsplit(": ").next().unwrap_or_default();
    format!("the file is truncated, corrupt or not ONNX ({cause})")
}

pub(crate) fn too_deep() -> String {
    format!("its subgraphs or types nest too deep; the limit is {MAX_NESTING} levels")
}
