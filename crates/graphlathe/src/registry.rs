//! All built-in passes.

use graphlathe_rewrite::manager::Registry;

/// The exact passes, the conversion of precision, and the passes of the back ends.
pub fn registry() -> Registry {
    let others = [
        graphlathe_precision::passes(),
        graphlathe_backend_circle::passes::passes(),
        graphlathe_backend_mdf::passes::passes(),
    ];
    let mut registry = graphlathe_passes::registry();
    for pass in others.into_iter().flatten() {
        registry.register(pass);
    }
    registry
}
