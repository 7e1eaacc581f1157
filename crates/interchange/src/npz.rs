//! Tensors as an archive of NumPy arrays.

use std::io::{self, Seek, Write};

use graphlathe_ir::{DType, Tensor};
use npyz::WriterBuilder;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

/// Streams `arrays` into an uncompressed npz. NumPy has no bf16, so that is written as f32.
pub fn write_npz<'a>(
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    out: impl Write + Seek,
) -> io::Result<()> {
    let mut archive = ZipWriter::new(out);
    let options = SimpleFileOptions::DEFAULT.compression_method(CompressionMethod::Stored);
    for (key, tensor) in arrays {
        archive.start_file(format!("{key}.npy"), options.large_file(true))?;
        write_npy(tensor, &mut archive)
            .map_err(|error| io::Error::new(error.kind(), format!("the array {key:?}: {error}")))?;
    }
    archive.finish()?.flush()
}

fn write_npy(tensor: &Tensor, out: &mut impl Write) -> io::Result<()> {
    let kind = match tensor.dtype() {
        DType::Str => return write_strings(tensor, out),
        DType::BF16 => {
            let widened = tensor.converted(DType::F32);
            return widened.iter().try_for_each(|widened| write_npy(widened, out));
        }
        DType::Bool => 'b',
        dtype => match crate::python_name(dtype).and_then(|name| name.chars().next()) {
            Some(initial) => initial,
            None => return Err(io::Error::other(format!("NumPy has no type for {dtype}"))),
        },
    };
    write_header(&format!("<{kind}{}", tensor.dtype().bits() / 8), tensor, out)?;
    for chunk in tensor.chunks() {
        out.write_all(&tensor.read(chunk.clone()))?;
        tensor.release(chunk);
    }
    Ok(())
}

/// As UTF-32, each padded to the longest.
fn write_strings(tensor: &Tensor, out: &mut impl Write) -> io::Result<()> {
    let strings = tensor.strings().unwrap_or_default().iter().map(|bytes| str::from_utf8(bytes));
    let strings = strings.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
    let width = strings.iter().map(|string| string.chars().count()).fold(1, usize::max);
    write_header(&format!("<U{width}"), tensor, out)?;
    for string in strings {
        let padded = string.chars().chain(std::iter::repeat('\0')).take(width);
        out.write_all(&padded.flat_map(|c| u32::from(c).to_le_bytes()).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn write_header(element: &str, tensor: &Tensor, out: &mut impl Write) -> io::Result<()> {
    let dtype = npyz::DType::Plain(element.parse().map_err(io::Error::other)?);
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    npyz::WriteOptions::new_header_only().dtype(dtype).shape(&shape).writer(out).write_header_only()?;
    Ok(())
}
