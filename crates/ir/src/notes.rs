//! Documentation and metadata that a file attaches to the parts of a model.

use bytes::Bytes;

use crate::Name;

/// Text that is attached to a part of a model. Files do not promise that it is UTF-8.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Notes {
    /// A description for people.
    pub doc: Bytes,
    /// Keys and values, in the file's order.
    pub metadata: Vec<(Bytes, Bytes)>,
    /// For a value: the denotations of its type and axes, outermost first.
    pub denotations: Vec<Name>,
    /// Fields that the IR does not model, as the source format encodes them: training graphs,
    /// sharding and quantization annotations. They refer to values by name.
    pub carried: Bytes,
}

impl Notes {
    /// Whether there is no text and nothing is carried.
    pub fn is_empty(&self) -> bool {
        *self == Notes::default()
    }

    /// `None` if there is nothing to keep, which is the usual case.
    pub fn boxed(self) -> Option<Box<Notes>> {
        if self.is_empty() { None } else { Some(Box::new(self)) }
    }
}
