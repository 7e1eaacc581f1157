//! Einsum's equations.

use itertools::Itertools;

/// The operands' terms and the result's term of an equation that has no spaces.
///
/// Without `->`, the result is the ellipsis, if any term has one, and then the letters that occur
/// once, in the order of their codes.
pub fn terms_and_result(equation: &str) -> (&str, String) {
    if let Some((terms, result)) = equation.split_once("->") {
        return (terms, result.to_string());
    }
    let letters = equation.chars().filter(char::is_ascii_alphabetic);
    let once = letters.filter(|&letter| equation.matches(letter).count() == 1);
    let ellipsis = if equation.contains("...") { "..." } else { "" };
    (equation, ellipsis.chars().chain(once.sorted()).collect())
}

#[cfg(test)]
mod tests {
    use super::terms_and_result;

    #[test]
    fn a_missing_result_is_implied() {
        assert_eq!(terms_and_result("ij,jk->ki"), ("ij,jk", "ki".into()));
        assert_eq!(terms_and_result("kj,ji"), ("kj,ji", "ik".into()));
        assert_eq!(terms_and_result("a...j,jB"), ("a...j,jB", "...Ba".into()));
        assert_eq!(terms_and_result("ii"), ("ii", String::new()));
    }
}
