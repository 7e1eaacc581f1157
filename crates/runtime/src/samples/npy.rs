//! One NumPy array as a tensor.

use std::io::Read;

use graphlathe_ir::{Bytes, DType, Tensor};
use npyz::{Endianness, NpyFile, Order, TypeChar};

use super::Problem;

pub(super) fn read(source: impl Read) -> Result<Tensor, Problem> {
    let file = NpyFile::new(source).map_err(|error| format!("it is not a NumPy array: {error}"))?;
    let npyz::DType::Plain(element) = file.dtype() else {
        return Err("it is a structured array".into());
    };
    if element.uses_pickled_array() {
        return Err(
            "it holds pickled objects, which are never loaded; save it with a numeric dtype".into(),
        );
    }
    let width = element.num_bytes().unwrap_or(0);
    let numeric = |prefix: &str| DType::from_name(&format!("{prefix}{}", width.saturating_mul(8)));
    let dtype = match element.type_char() {
        TypeChar::Bool => Some(DType::Bool),
        TypeChar::Int => numeric("i"),
        TypeChar::Uint => numeric("u"),
        TypeChar::Float => numeric("f"),
        TypeChar::Complex => numeric("c").filter(|_| element.endianness() != Endianness::Big),
        TypeChar::UnicodeStr | TypeChar::ByteStr if width > 0 => Some(DType::Str),
        _ => None,
    };
    let dtype = dtype.ok_or_else(|| format!("its dtype {element} is not supported"))?;
    let (shape, order): (Vec<usize>, _) =
        (file.shape().iter().map(|&size| size as usize).collect(), file.order());
    let len = shape
        .iter()
        .try_fold(width, |len, &size| len.checked_mul(size))
        .ok_or("its shape is too large")?;
    let mut bytes = Vec::new();
    if file.into_inner().take(len as u64).read_to_end(&mut bytes)? < len {
        return Err("it is truncated".into());
    }
    let unit = if element.type_char() == TypeChar::UnicodeStr { 4 } else { width };
    if element.endianness() == Endianness::Big {
        bytes.chunks_exact_mut(unit).for_each(<[u8]>::reverse);
    }
    if order == Order::Fortran {
        bytes = row_major(&bytes, &shape, width);
    }
    if dtype != DType::Str {
        return Ok(Tensor::from_bytes(dtype, &shape, bytes.into())?);
    }
    let string = |padded: &[u8]| match element.type_char() {
        TypeChar::UnicodeStr => {
            let characters = padded
                .as_chunks()
                .0
                .iter()
                .filter_map(|code| char::from_u32(u32::from_le_bytes(*code)));
            Bytes::from(characters.take_while(|&c| c != '\0').collect::<String>())
        }
        _ => padded.iter().copied().take_while(|&byte| byte != 0).collect(),
    };
    Ok(Tensor::from_strings(&shape, bytes.chunks_exact(width).map(string).collect())?)
}

fn row_major(bytes: &[u8], shape: &[usize], width: usize) -> Vec<u8> {
    let element = |mut flat: usize| {
        let mut source = 0;
        for size in shape.iter().rev() {
            (source, flat) = (source * size + flat % size, flat / size);
        }
        &bytes[source * width..][..width]
    };
    (0..bytes.len() / width).flat_map(element).copied().collect()
}
