//! Pipelines of models with state.
