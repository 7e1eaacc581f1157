//! What a model says beside its computation: documentation, metadata and source lines.

use bytes::Bytes;
use graphlathe_ir::{Name, Notes, name};
use graphlathe_onnx_wire::StringStringEntryProto;
use prost::Message;

pub(crate) fn notes(doc: Bytes, metadata: Vec<StringStringEntryProto>) -> Notes {
    let entry = |entry: StringStringEntryProto| {
        (entry.key.unwrap_or_default(), entry.value.unwrap_or_default())
    };
    Notes { doc, metadata: metadata.into_iter().map(entry).collect(), ..Notes::default() }
}

/// Notes that also keep `carried`: the fields that the IR has no place for, to be written back.
pub(crate) fn notes_carrying(
    doc: Bytes,
    metadata: Vec<StringStringEntryProto>,
    carried: &impl Message,
) -> Notes {
    Notes { carried: carried.encode_to_vec().into(), ..notes(doc, metadata) }
}

/// Drops the denotations if all are empty, as they nearly always are.
pub(crate) fn without_blank_denotations(notes: Notes) -> Notes {
    if notes.denotations.iter().all(Name::is_empty) {
        Notes { denotations: Vec::new(), ..notes }
    } else {
        notes
    }
}

/// The innermost frame of the stack trace that PyTorch's exporter attaches, as `file.py:line`.
pub(crate) fn source_line(notes: &Notes) -> Option<Name> {
    let (_, trace) = notes.metadata.iter().find(|(key, _)| key == "pkg.torch.onnx.stack_trace")?;
    let frame = trace
        .rsplit(|&byte| byte == b'\n')
        .find_map(|line| line.trim_ascii_start().strip_prefix(b"File \""))?;
    let (path, rest) = str::from_utf8(frame).ok()?.split_once("\", line ")?;
    Some(name!("{}:{}", path.rsplit(['/', '\\']).next()?, rest.split(',').next()?))
}
