//! Parameters, buffers and constants, as views of the archive.

use std::ops::Range;
use std::sync::Arc;

use graphlathe_ir::{Bytes, DType, Dim, Name, Storage, Tensor};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::archive::Archive;
use crate::program::{InputSpec, Program, SymInt, TensorMeta};
use crate::{Error, layout};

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

/// By their names in the module.
pub type Weights = FxHashMap<Name, (Tensor, Place)>;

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
        let refused =
            |cause: &str| Error::Refused(format!("the weight {name:?} is not read: {cause}"));
        let (folder, payload) = payloads.get(name).ok_or_else(|| damaged("is not listed"))?;
        if payload.use_pickle {
            return Err(refused(
                "it is pickled, as tensor subclasses are, and nothing is unpickled",
            ));
        }
        let meta = payload.tensor_meta.as_ref().ok_or_else(|| damaged("has no type"))?;
        meta.ty().map_err(|cause| refused(&cause))?;
        let place = Place::new(format!("data/{folder}/{}", payload.path_name), meta)
            .ok_or_else(|| damaged("has impossible sizes, strides or offset"))?;
        if !entries.contains_key(&place.entry) {
            entries.insert(place.entry.clone(), archive.locate(&place.entry)?);
        }
        let (storage, range) = &entries[&place.entry];
        let tensor = place.view(storage, range).ok_or_else(|| match range.len() {
            0 => refused("it has no data, as in a model on the meta device"),
            length => damaged(&format!("does not fit the {length} bytes of {:?}", place.entry)),
        })?;
        weights.insert(name.clone(), (tensor, place));
    }
    Ok(weights)
}

impl Place {
    fn new(entry: String, meta: &TensorMeta) -> Option<Place> {
        let natural = |number: &SymInt| usize::try_from(number.dim().fixed()?).ok();
        let naturals = |numbers: &[SymInt]| numbers.iter().map(natural).collect::<Option<Vec<_>>>();
        let (sizes, strides) = (naturals(&meta.sizes)?, naturals(&meta.strides)?);
        let (dtype, offset) = (meta.dtype.dtype()?, natural(&meta.storage_offset)?);
        let mut place = Place { entry, dtype, sizes, strides, offset };
        if meta.is_complex() {
            // They came from an i64, so twice each still fits.
            place.strides.iter_mut().chain([&mut place.offset]).for_each(|number| *number *= 2);
            place.sizes.push(2);
            place.strides.push(1);
        }
        (place.sizes.len() == place.strides.len()).then_some(place)
    }

    /// `None` if the tensor does not lie inside `entry`.
    fn view(&self, storage: &Arc<dyn Storage>, entry: &Range<usize>) -> Option<Tensor> {
        let Place { dtype, sizes, strides, offset, .. } = self;
        if sizes.contains(&0) {
            return Tensor::from_bytes(*dtype, sizes, Bytes::new()).ok();
        }
        let axes = sizes.iter().zip(strides);
        let span = axes.clone().try_fold(1, |span: usize, (size, stride)| {
            span.checked_add((size - 1).checked_mul(*stride)?)
        })?;
        let start = entry.start.checked_add(dtype.byte_len(*offset)?)?;
        let end = start.checked_add(dtype.byte_len(span)?).filter(|&end| end <= entry.end)?;
        let stored = Tensor::view(*dtype, &[span], Arc::clone(storage), start..end).ok()?;
        let axes =
            axes.map(|(&size, &stride)| (Dim::Fixed(size as i64), Dim::Fixed(stride as i64)));
        if layout::is_contiguous(&layout::runs(axes)) {
            return stored.reshaped(sizes);
        }
        let count = sizes.iter().try_fold(1, |count: usize, &size| count.checked_mul(size));
        count.filter(|&count| count <= span.max(MAX_EXPANDED))?;
        stored.strided(sizes, 0, &strides.iter().map(|&stride| stride as isize).collect::<Vec<_>>())
    }
}
