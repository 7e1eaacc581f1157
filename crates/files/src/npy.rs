//! Tensors as NumPy arrays.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;

use graphlathe_ir::{Bytes, DType, Storage, Tensor};
use npyz::{Endianness, NpyHeader, Order, TypeChar, TypeStr};

use crate::Problem;

const MAGIC: &[u8] = b"\x93NUMPY";
/// The longest header that NumPy itself reads.
const MAX_HEADER: u32 = 10_000;

/// What an array's header says.
struct Layout {
    element: TypeStr,
    dtype: DType,
    shape: Vec<usize>,
    order: Order,
    /// The bytes of one element, and of all.
    width: usize,
    len: usize,
}

/// Everything before the elements. The parser trusts the numbers in that, so they are checked here.
fn header(mut source: impl Read) -> Result<Vec<u8>, Problem> {
    let mut next = |count: u32| -> Result<Vec<u8>, Problem> {
        let mut bytes = vec![0; count as usize];
        source.read_exact(&mut bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => "it is empty or truncated".into(),
            _ => Problem::from(error),
        })?;
        Ok(bytes)
    };
    let start = next(8)?;
    if !start.starts_with(MAGIC) {
        return Err("it is not a NumPy array".into());
    }
    let field = next(if start[MAGIC.len()] == 1 { 2 } else { 4 })?;
    let length = field.iter().rev().fold(0, |length, &byte| length << 8 | u32::from(byte));
    if length > MAX_HEADER {
        return Err(format!("its header has {length} bytes, and the limit is {MAX_HEADER}").into());
    }
    let fields = next(length)?;
    let text = String::from_utf8_lossy(&fields);
    // A plain array has the braces around all, and the brackets of its shape.
    if text.matches(['(', '[', '{']).count() > 2 {
        return Err("it is a structured array, or its header is damaged".into());
    }
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    numbers
        .try_fold(4, |product: i64, digits| product.checked_mul(digits.parse::<i64>().ok()?.max(1)))
        .ok_or("its shape is too large")?;
    Ok([start, field, fields].concat())
}

fn layout(source: impl Read) -> Result<Layout, Problem> {
    let file = NpyHeader::from_reader(header(source)?.as_slice())
        .map_err(|error| format!("it is not a NumPy array: {error}"))?;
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
        TypeChar::Complex if element.endianness() != Endianness::Big => numeric("c"),
        TypeChar::UnicodeStr | TypeChar::ByteStr if width > 0 => Some(DType::Str),
        _ => None,
    };
    let dtype = dtype.ok_or_else(|| format!("its dtype {element} is not supported"))?;
    let shape: Vec<usize> = file.shape().iter().map(|&size| size as usize).collect();
    let order = file.order();
    let len = shape
        .iter()
        .try_fold(width, |len, &size| len.checked_mul(size))
        .ok_or("its shape is too large")?;
    Ok(Layout { element, dtype, shape, order, width, len })
}

/// The array at `range` of `storage`, as a view of that if its elements lie as a tensor's do.
pub(crate) fn view(storage: Arc<dyn Storage>, range: Range<usize>) -> Result<Tensor, Problem> {
    let whole = storage.bytes().get(range.clone()).ok_or("it is truncated")?;
    let mut rest = whole;
    let Layout { element, dtype, shape, order, len, .. } = layout(&mut rest)?;
    if dtype == DType::Str
        || order != Order::C
        || element.endianness() == Endianness::Big
        || rest.len() != len
    {
        return read(whole);
    }
    Ok(Tensor::view(dtype, &shape, storage, range.end - len..range.end)?)
}

/// Reads one array. Pickled objects are refused.
pub fn read(mut source: impl Read) -> Result<Tensor, Problem> {
    let Layout { element, dtype, shape, order, width, len } = layout(&mut source)?;
    let mut bytes = Vec::new();
    if source.take(len as u64).read_to_end(&mut bytes)? < len {
        return Err("it is truncated".into());
    }
    let unit = if element.type_char() == TypeChar::UnicodeStr { 4 } else { width };
    if element.endianness() == Endianness::Big {
        for element in bytes.chunks_exact_mut(unit) {
            element.reverse();
        }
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
            source = source * size + flat % size;
            flat /= size;
        }
        &bytes[source * width..][..width]
    };
    (0..bytes.len() / width).flat_map(element).copied().collect()
}

/// Writes one array. NumPy has no bf16, so that is widened.
pub fn write(out: impl Write, tensor: &Tensor) -> io::Result<()> {
    if tensor.dtype() == DType::BF16
        && let Some(widened) = tensor.converted(DType::F32)
    {
        return write_array(out, &widened);
    }
    write_array(out, tensor)
}

fn write_array(mut out: impl Write, tensor: &Tensor) -> io::Result<()> {
    const ALIGNMENT: usize = 64;
    const START: &[u8] = b"\x93NUMPY\x01\x00";
    let dtype = tensor.dtype();
    let longest =
        tensor.strings().map(|strings| strings.iter().map(Bytes::len).fold(1, usize::max));
    let element = match (dtype, longest) {
        (_, Some(longest)) => format!("|S{longest}"),
        (DType::Bool, _) => "|b1".into(),
        _ if dtype.name()[1..] == dtype.bits().to_string() && dtype.bits() >= 8 => {
            format!("<{}{}", &dtype.name()[..1], dtype.bits() / 8)
        }
        _ => return Err(io::Error::other(format!("NumPy has no type for {dtype}"))),
    };
    let shape: String = tensor.shape().iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '{element}', 'fortran_order': False, 'shape': ({shape})}}");
    let length = (START.len() + 2 + header.len() + 1).next_multiple_of(ALIGNMENT) - START.len() - 2;
    out.write_all(START)?;
    out.write_all(&u16::try_from(length).map_err(io::Error::other)?.to_le_bytes())?;
    writeln!(out, "{header:0$}", length - 1)?;
    if let (Some(strings), Some(longest)) = (tensor.strings(), longest) {
        let padded = |string: &Bytes| [&string[..], &vec![0; longest - string.len()]].concat();
        return strings.iter().try_for_each(|string| out.write_all(&padded(string)));
    }
    tensor.chunks().try_for_each(|chunk| tensor.read_once(chunk, |bytes| out.write_all(bytes)))
}
