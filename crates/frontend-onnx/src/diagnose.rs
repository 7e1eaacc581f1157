//! Says what a file is when it is not an ONNX model.

use prost::DecodeError;

use crate::error::Error;

/// `error` is `None` if the bytes decode, but hold no graph.
pub(crate) fn explain(bytes: &[u8], error: Option<DecodeError>) -> Error {
    let at = |offset: usize, magic: &[u8]| {
        bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic))
    };
    let instead = |what: &str| format!("this is {what}, not an ONNX model");
    let cause = if bytes.is_empty() {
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
    } else if let Some(error) = error {
        return undecodable(error);
    } else {
        "it holds no graph: the file is truncated, corrupt or not ONNX".into()
    };
    Error::Unreadable(cause)
}

/// The error for bytes that are not a valid message.
pub(crate) fn undecodable(error: DecodeError) -> Error {
    let error = error.to_string();
    if error.contains("recursion limit") {
        return Error::TooDeep;
    }
    let cause = error.rsplit(": ").next().unwrap_or_default();
    Error::Unreadable(format!("the file is truncated, corrupt or not ONNX ({cause})"))
}
