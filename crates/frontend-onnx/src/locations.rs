//! Finds the data files that a model names, without reading the model.
//!
//! This is asked of any file beside one that is about to be replaced. So it skips all that cannot
//! hold a tensor, maps nothing, and also serves for a model that is too new or too damaged to load.

use std::collections::BTreeSet;
use std::io::{self, BufReader, Read, Seek};

use graphlathe_ir::verify::MAX_NESTING;
use graphlathe_onnx_wire::StringStringEntryProto;
use prost::Message;
use prost::encoding::WireType;

/// The most bytes of an entry of external data that is read. No path is longer.
const LONGEST_ENTRY: u64 = 1 << 16;
/// Each level of subgraphs is a graph, a node and an attribute.
const MAX_DEPTH: usize = 3 * MAX_NESTING + 8;

/// The messages on the way to a tensor's external data.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Training,
    Function,
    Graph,
    Node,
    Attribute,
    SparseTensor,
    Tensor,
    ExternalData,
}

impl Kind {
    /// What the field with this number holds, if that can contain external data.
    fn field(self, number: u64) -> Option<Kind> {
        use Kind::*;
        Some(match (self, number) {
            (Model, 20) => Training,
            (Model, 25) => Function,
            (Model, 7) | (Training, 1 | 2) | (Attribute, 6 | 11) => Graph,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Graph, 15) | (Attribute, 22 | 23) => SparseTensor,
            (Graph, 5) | (Attribute, 5 | 10) | (SparseTensor, 1 | 2) => Tensor,
            (Tensor, 13) => ExternalData,
            _ => return None,
        })
    }
}

/// The locations of a model's external data, relative to its folder. A file that is not a model has
/// none.
pub fn data_locations(file: impl Read + Seek, len: u64) -> Vec<String> {
    let mut scan = Scan { source: BufReader::new(file), position: 0, found: BTreeSet::new() };
    // An error only says where the file stops being ONNX.
    let _ = scan.message(Kind::Model, len, 0);
    scan.found.into_iter().collect()
}

struct Scan<R> {
    source: BufReader<R>,
    position: u64,
    found: BTreeSet<String>,
}

impl<R: Read + Seek> Scan<R> {
    /// Scans the fields of a message that ends at the position `end`.
    fn message(&mut self, kind: Kind, end: u64, depth: usize) -> io::Result<()> {
        while self.position < end {
            let key = self.varint()?;
            let number = key >> 3;
            if number == 0 {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let wire_type = WireType::try_from(key & 7)?;
            let len = self.payload_len(wire_type)?;
            if len > end.saturating_sub(self.position) {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let is_message = wire_type == WireType::LengthDelimited;
            match kind.field(number) {
                Some(Kind::ExternalData) if is_message && len <= LONGEST_ENTRY => {
                    self.entry(len)?
                }
                Some(inner) if is_message && depth < MAX_DEPTH => {
                    self.message(inner, self.position + len, depth + 1)?
                }
                _ => {
                    self.source.seek_relative(len as i64)?;
                    self.position += len;
                }
            }
        }
        Ok(())
    }

    /// How many bytes of the field are still to come. A varint is read here, which leaves none.
    fn payload_len(&mut self, wire_type: WireType) -> io::Result<u64> {
        match wire_type {
            WireType::Varint => {
                self.varint()?;
                Ok(0)
            }
            WireType::SixtyFourBit => Ok(8),
            WireType::ThirtyTwoBit => Ok(4),
            WireType::LengthDelimited => self.varint(),
            WireType::StartGroup | WireType::EndGroup => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Reads one key and value of a tensor's external data.
    fn entry(&mut self, len: u64) -> io::Result<()> {
        let mut bytes = vec![0; len as usize];
        self.source.read_exact(&mut bytes)?;
        self.position += len;
        let entry = StringStringEntryProto::decode(bytes.as_slice())?;
        if entry.key.is_some_and(|key| key == "location") {
            self.found.insert(String::from_utf8_lossy(&entry.value.unwrap_or_default()).into());
        }
        Ok(())
    }

    fn varint(&mut self) -> io::Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let mut byte = [0];
            self.source.read_exact(&mut byte)?;
            self.position += 1;
            value |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }
}
