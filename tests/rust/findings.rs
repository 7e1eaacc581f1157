//! Inputs on which `scripts/fuzz.py` once found a fault.

use graphlathe::rewrite::manager::Pipeline;

use crate::support::message;

#[test]
fn only_a_value_in_a_pipeline_is_quoted_so_that_all_of_it_prints_back() {
    for text in [r#""""#, r#""a b""#, r#"a{"b c"=1}"#] {
        assert!(message(text.parse::<Pipeline>()).starts_with("the pipeline needs"), "{text}");
    }
}
