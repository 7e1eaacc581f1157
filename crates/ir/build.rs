//! Generates the enum `Op` from the operator tables, so that the two cannot disagree.

use std::collections::BTreeSet;
use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

/// Each table, its domain, and what stands before the names of its variants.
const TABLES: [(&str, &str, &str); 4] = [
    ("ai.onnx", "", ""),
    ("legacy", "", ""),
    ("ai.onnx.ml", "ai.onnx.ml", ""),
    ("com.microsoft", "com.microsoft", "Ms"),
];

fn main() -> Result<(), Box<dyn Error>> {
    let mut seen = BTreeSet::new();
    let mut code = String::from("operators! {\n");
    for (table, domain, prefix) in TABLES {
        let path = format!("src/dialect/tables/{table}.tsv");
        println!("cargo::rerun-if-changed={path}");
        for row in fs::read_to_string(path)?.lines() {
            let (name, _) = row.split_once('\t').ok_or("a row has one column")?;
            if seen.insert((domain, name.to_owned())) {
                let variant = name.replace('_', "");
                writeln!(code, "    {prefix}{variant} = ({domain:?}, {name:?}),")?;
            }
        }
    }
    code.push_str("}\n");
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("operators.rs"), code)?)
}
