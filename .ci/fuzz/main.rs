//! Feeds bytes to the parser that the variable PARSER names, and what it accepts to what follows it.
//! An error is fine. A panic, a hang or a huge allocation is a finding.

#![no_main]

use std::io::{Cursor, Write};
use std::sync::LazyLock;

use graphlathe::inspect::table::Aggregate;
use graphlathe::inspect::{self, drawing};
use graphlathe::ir::text::{self, Detail};
use graphlathe::precision::Plan;
use graphlathe::rewrite::manager::Pipeline;
use graphlathe::{Compiler, Model};
use graphlathe_bundle::Manifest;

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("PARSER").expect("set PARSER"));
const LAYERS: &str = include_str!("../../tests/rust/fixtures/layers.v1.glir");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = parse(bytes);
});

fn parse(bytes: &[u8]) -> Option<()> {
    let text = || str::from_utf8(bytes).ok();
    match PARSER.as_str() {
        "onnx" => compile(graphlathe::load_bytes(bytes.to_vec()).ok()?),
        "text" => compile(text()?.parse().ok()?),
        "pt2" => compile(graphlathe_frontend_pt2::read_bytes(zipped(bytes)?.into()).ok()?),
        "npy" => {
            let tensor = graphlathe_files::npy::read(bytes).ok()?;
            graphlathe_files::npy::write(std::io::sink(), &tensor).ok()
        }
        "pipeline" => {
            let pipeline: Pipeline = text()?.parse().ok()?;
            assert_eq!(pipeline.to_string().parse::<Pipeline>().ok().as_ref(), Some(&pipeline));
            Compiler::default().transform(LAYERS.parse().ok()?, pipeline).ok().map(drop)
        }
        "plan" => {
            let plan: Plan = serde_json::from_slice(bytes).ok()?;
            Compiler::default().apply_plan(LAYERS.parse().ok()?, &plan).ok().map(drop)
        }
        "reports" => {
            let mut reports = Aggregate::default();
            reports.add_json("", text()?).or_else(|_| reports.add_csv("", text().unwrap())).ok()?;
            reports.tables().iter().for_each(|table| drop(table.to_string()));
            Some(())
        }
        "bundle" => {
            let manifest = Manifest::parse(text()?).ok()?;
            graphlathe_bundle::Pipeline::new(manifest.stages().ok()?, &manifest.wiring(), &[])
                .ok()?;
            manifest.write(&mut Vec::new()).ok()
        }
        other => panic!("there is no parser {other}"),
    }
}

fn compile(model: Model) -> Option<()> {
    let _ = text::print(&model, Detail::Complete).to_string();
    let _ = drawing::whole(&inspect::with_types(model.clone()).graph, Default::default()).svg();
    let _ = inspect::stats(&model, &Default::default());
    let mut compiler = Compiler::default();
    compiler.settings.opset =
        Some(if model.graph.node_capacity().is_multiple_of(2) { 13 } else { 23 });
    graphlathe::Encoded::new(&compiler.optimize(model, None).ok()?.0).ok().map(drop)
}

/// An archive of the entries `NAME\nCONTENTS\n--\n`, since mutations would break a real one's checksums.
fn zipped(bytes: &[u8]) -> Option<Vec<u8>> {
    const END: &[u8] = b"\n--\n";
    let (mut zip, mut rest) = (zip::ZipWriter::new(Cursor::new(Vec::new())), bytes);
    while let Some(end) = rest.windows(END.len()).position(|window| window == END) {
        let (name, contents) = rest[..end].split_at(rest[..end].iter().position(|&b| b == b'\n')?);
        zip.start_file(str::from_utf8(name).ok()?, zip::write::SimpleFileOptions::default())
            .ok()?;
        zip.write_all(&contents[1..]).ok()?;
        rest = &rest[end + END.len()..];
    }
    Some(zip.finish().ok()?.into_inner())
}
