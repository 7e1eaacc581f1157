//! Sizes as SymPy prints them: `Mul(Integer(3), Symbol('s77', positive=True, integer=True))`.

use graphlathe_ir::Dim;

const MAX_DEPTH: usize = 32;
const MAX_POWER: i64 = 8;

/// Unknown if the text is anything but integer arithmetic.
pub fn parse(mut text: &str) -> Dim {
    match expression(&mut text, 0) {
        Some(dim) if text.is_empty() => dim,
        _ => Dim::Unknown,
    }
}

/// Takes one call off the front of `text`.
fn expression(text: &mut &str, depth: usize) -> Option<Dim> {
    if depth >= MAX_DEPTH {
        return None;
    }
    let (function, rest) = text.split_once('(')?;
    *text = rest;
    if let "Integer" | "Symbol" = function {
        let (inside, rest) = text.split_once(')')?;
        *text = rest;
        return match function {
            "Integer" => inside.parse().ok().map(Dim::Fixed),
            _ => inside.split('\'').nth(1).map(Dim::symbol),
        };
    }
    let mut value = expression(text, depth + 1)?;
    while let Some(rest) = text.strip_prefix(", ") {
        *text = rest;
        value = apply(function, value, expression(text, depth + 1)?)?;
    }
    *text = text.strip_prefix(')')?;
    // With one argument the loop has not looked at the function, which may be a rounding or a
    // conversion, such as `TruncToInt`.
    let is_arithmetic = apply(function, Dim::ONE, Dim::ONE).is_some();
    if is_arithmetic { Some(value) } else { None }
}

/// `None` for a function that is not integer arithmetic.
fn apply(function: &str, a: Dim, b: Dim) -> Option<Dim> {
    Some(match function {
        "Add" => a + b,        // not an operator
        "Mul" => a * b,        // not an operator
        "Max" => a.maximum(b), // not an operator
        "Min" => a.minimum(b), // not an operator
        "FloorDiv" | "CleanDiv" => a.floor_div(b),
        "Mod" | "PythonMod" => a.clone() - a.floor_div(&b) * b, // not an operator
        "Pow" | "PowByNatural" => power(&a, &b)?,               // not an operator
        _ => return None,
    })
}

fn power(base: &Dim, exponent: &Dim) -> Option<Dim> {
    let Dim::Fixed(count @ 0..=MAX_POWER) = *exponent else { return None };
    Some(Dim::product(std::iter::repeat_n(base, count as usize)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_integer_arithmetic() {
        let s = Dim::symbol("s7");
        let text = "Symbol('s7', positive=True, integer=True)";
        let read = |pattern: &str| parse(&pattern.replace('#', text));
        assert_eq!(read("Add(Mul(Integer(3), #, #), Integer(-1))"), s.clone() * &s * 3 - 1);
        assert_eq!(read("FloorDiv(Pow(#, Integer(2)), Integer(4))"), (s.clone() * &s).floor_div(4));
        assert_eq!(read("PythonMod(Integer(-7), Integer(4))"), Dim::ONE);
        for unknown in ["TruncToInt(#)", "Pow(#, Integer(-1))", "Add(#, #", "#)", ""] {
            assert_eq!(read(unknown), Dim::Unknown, "{unknown}");
        }
        assert_eq!(parse(&"Add(".repeat(100_000)), Dim::Unknown);
    }
}
