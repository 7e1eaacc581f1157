//! Checksummed pipelines of models, in LEAPP's format.
