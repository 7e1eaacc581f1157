//! The classical machine-learning operators that prepare features or map labels.

use super::elementwise;
use crate::infer::outcome::{Outcome, Stop};
use crate::infer::site::Site;
use crate::{AttrValue, DType, Dim, Op};

pub fn ml(site: &mut Site<'_>) -> Outcome {
    match site.schema.op {
        Op::Binarizer | Op::Imputer | Op::Normalizer | Op::Scaler => elementwise::same_shape(site),
        Op::LabelEncoder if site.schema.since > 1 => {
            let values = site
                .node
                .attributes()
                .iter()
                .find(|attribute| attribute.name.starts_with("values_"));
            let dtype = values.map(|attribute| match &attribute.value {
                AttrValue::Tensor(tensor) => tensor.dtype(),
                AttrValue::Floats(_) => DType::F32,
                AttrValue::Ints(_) => DType::I64,
                _ => DType::Str,
            });
            site.set_dtype(0, dtype);
            site.copy_shape(0, 0)
        }
        Op::ArrayFeatureExtractor => {
            let (_, lead) = site.shape(0)?.split_last().ok_or(Stop::Unknown)?;
            // A vector of features comes back as one row.
            let lead = if lead.is_empty() { &[Dim::ONE] } else { lead };
            site.set_shape(0, [lead, &[Dim::product(site.shape(1)?)]].concat())
        }
        Op::TreeEnsemble => {
            let [rows, _] = site.dims(0)?;
            site.set_shape(0, [rows.clone(), site.int("n_targets")?.into()])
        }
        _ => Err(Stop::NoRule),
    }
}
