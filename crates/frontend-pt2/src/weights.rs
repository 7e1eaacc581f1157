//! Parameters, buffers and constants, as views of the archive.

use std::sync::Arc;

use graphlathe_ir::{Bytes, DType, Dim, Name, Tensor};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::archive::{Archive, Extent};
use crate::error::Error;
use crate::layout::{self, Axis};
use crate::program::{InputSpec, Program, SymInt, TensorMeta};

/// The most elements of a weight that repeats its stored ones, as an expanded tensor does.
const MAX_EXPANDED: usize = 1 << 31;

#[derive(Deserialize)]
struct Config {
    config: FxHashMap<Name, Payload>,
}

#[derive(Deserialize)]
struct Payload {
    path_name: String,
    use_pickle: bool,
    tensor_meta: Option<TensorMeta>,
}

/// Where a weight lies. Tied weights have equal places.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Place {
    pub entry: String,
    dtype: DType,
    sizes: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

pub struct StoredWeight {
    pub tensor: Tensor,
    pub place: Place,
}

/// By their names in the module.
pub type Weights = FxHashMap<Name, StoredWeight>;

/// The weights that the program takes.
pub fn read(archive: &mut Archive<'_>, program: &Program) -> Result<Weights, Error> {
    let mut payloads = FxHashMap::default();
    for folder in ["constants", "weights"] {
        let name = format!("data/{folder}/{}_{folder}_config.json", archive.model);
        let listed = archive.json::<Config>(&name)?.config;
        payloads.extend(listed.into_iter().map(|(name, payload)| (name, (folder, payload))));
    }
    let mut entries = FxHashMap::default();
    let mut weights = Weights::default();
    for spec in &program.graph_module.signature.input_specs {
        let InputSpec::Parameter { parameter_name: name } = spec else { continue };
        let damaged = |cause: &str| Error::Damaged(format!("the weight {name:?} {cause}"));
        let unsupported =
            |reason: &str| Error::Weight { name: name.to_string(), reason: reason.into() };
        let (folder, payload) = payloads.get(name).ok_or_else(|| damaged("is not listed"))?;
        if payload.use_pickle {
            return Err(unsupported(
                "it is pickled, as tensor subclasses are, and nothing is unpickled",
            ));
        }
        let meta = payload.tensor_meta.as_ref().ok_or_else(|| damaged("has no type"))?;
        meta.ty().map_err(|cause| unsupported(&cause))?;
        let place = Place::new(format!("data/{folder}/{}", payload.path_name), meta)
            .ok_or_else(|| damaged("has impossible sizes, strides or offset"))?;
        if !entries.contains_key(&place.entry) {
            entries.insert(place.entry.clone(), archive.locate(&place.entry)?);
        }
        let extent = &entries[&place.entry];
        let tensor = place.view(extent).ok_or_else(|| match extent.range.len() {
            0 => unsupported("it has no data, as in a model on the meta device"),
            length => damaged(&format!("does not fit the {length} bytes of {:?}", place.entry)),
        })?;
        weights.insert(name.clone(), StoredWeight { tensor, place });
    }
    Ok(weights)
}

impl Place {
    /// `None` if a size, a stride or the offset is not a fixed number of at least 0.
    fn new(entry: String, meta: &TensorMeta) -> Option<Place> {
        let natural = |number: &SymInt| usize::try_from(number.dim().fixed()?).ok();
        let naturals = |numbers: &[SymInt]| numbers.iter().map(natural).collect::<Option<Vec<_>>>();
        let sizes = naturals(&meta.sizes)?;
        let strides = naturals(&meta.strides)?;
        let dtype = meta.dtype.dtype()?;
        let offset = natural(&meta.storage_offset)?;
        let mut place = Place { entry, dtype, sizes, strides, offset };
        if meta.is_complex() {
            // Count parts, not complex numbers. Each count came from an i64, so twice it fits.
            for stride in &mut place.strides {
                *stride *= 2;
            }
            place.offset *= 2;
            place.sizes.push(2);
            place.strides.push(1);
        }
        if place.sizes.len() == place.strides.len() { Some(place) } else { None }
    }

    /// `None` if the tensor does not lie inside `entry`.
    fn view(&self, entry: &Extent) -> Option<Tensor> {
        let Place { dtype, sizes, strides, offset, .. } = self;
        if sizes.contains(&0) {
            return Tensor::from_bytes(*dtype, sizes, Bytes::new()).ok();
        }
        let span = self.span()?;
        let start = entry.range.start.checked_add(dtype.byte_len(*offset)?)?;
        let end = start.checked_add(dtype.byte_len(span)?)?;
        if end > entry.range.end {
            return None;
        }
        let stored = Tensor::view(*dtype, &[span], Arc::clone(&entry.storage), start..end).ok()?;
        let axes = sizes.iter().zip(strides).map(|(&size, &stride)| Axis {
            size: Dim::Fixed(size as i64),
            stride: Dim::Fixed(stride as i64),
        });
        if layout::is_contiguous(axes) {
            return stored.reshaped(sizes);
        }
        let count = sizes.iter().try_fold(1, |count: usize, &size| count.checked_mul(size))?;
        if count > span.max(MAX_EXPANDED) {
            return None;
        }
        let strides: Vec<_> = strides.iter().map(|&stride| stride as isize).collect();
        stored.strided(sizes, 0, &strides)
    }

    /// How many stored elements lie from the tensor's first to its last. No size may be 0.
    fn span(&self) -> Option<usize> {
        let mut span: usize = 1;
        for (size, stride) in self.sizes.iter().zip(&self.strides) {
            span = span.checked_add((size - 1).checked_mul(*stride)?)?;
        }
        Some(span)
    }
}
